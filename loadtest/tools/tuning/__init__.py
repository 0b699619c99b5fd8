"""`loadtest tune`: launching a server with different settings, to find the cheapest that passes."""
