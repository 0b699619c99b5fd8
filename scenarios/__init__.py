"""Locustfiles to run, copy and change."""
