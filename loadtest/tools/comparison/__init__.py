"""Runs set side by side, and the regression gate."""
