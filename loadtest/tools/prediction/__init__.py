"""Runs in virtual time against a modelled server, and the fitting of that model."""
