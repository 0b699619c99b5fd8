"""Reads files as people really save them. Knows encodings and layouts, not what columns mean."""

from loadtest.files.records import read_records
from loadtest.files.text import read_text

__all__ = ["read_records", "read_text"]
