"""The built-in adapters, one module a server."""
