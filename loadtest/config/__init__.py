"""Flags, config files, units, the SLO's grammar and keys, parsed once into typed settings."""
