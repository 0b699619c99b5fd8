"""Reads files as people really save them. Knows encodings and layouts, not what columns mean."""

from loadtest.files.records import read_records
from loadtest.files.text import read_text
from loadtest.files.toml import read_toml

__all__ = ["read_records", "read_text", "read_toml"]
