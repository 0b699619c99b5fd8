"""The HTTP client: connections, polling, the clock, and one call made into its record."""
