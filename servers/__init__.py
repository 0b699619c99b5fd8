"""The servers under test: adapters, wire protocols and the bundled servers."""
