"""`loadtest schema summary`: the JSON Schema of summary.json, made from its types."""

import argparse
import json

import msgspec

from loadtest.figures.schema import Summary

_DRAFT = "https://json-schema.org/draft/2020-12/schema"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="loadtest schema", description="Print a JSON Schema.")
    parser.add_argument("file", choices=["summary"], help="The file that it describes.")
    parser.parse_args(argv)
    print(json.dumps({"$schema": _DRAFT, **msgspec.json.schema(Summary)}, indent=2))
    return 0
