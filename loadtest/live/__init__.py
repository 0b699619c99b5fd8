"""Watching a run as it goes: the progress line and the Prometheus exporter."""
