"""Reads files as people really save them. Knows encodings and layouts, not what columns mean."""
