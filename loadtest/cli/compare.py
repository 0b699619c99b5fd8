"""`loadtest compare RUN...`: set runs side by side, and check them against the first."""

import argparse
import sys
from functools import partial
from pathlib import Path

import msgspec

from loadtest.config import units
from loadtest.config.argv import add_flag
from loadtest.tools.comparison.entry import read_entry
from loadtest.tools.comparison.runs import compare
from loadtest.tools.comparison.tables import comparison_markdown, print_comparison
from loadtest.verdict.summary import EXIT_MISSED, EXIT_NO_CONCLUSION, EXIT_OK
from servers.errors import SetupError

_EXIT_CODES = {"pass": EXIT_OK, "regression": EXIT_MISSED, "inconclusive": EXIT_NO_CONCLUSION}


def main(argv: list[str]) -> int:
    given = _parser().parse_intermixed_args(argv)
    folders: list[Path] = given.runs
    if len(folders) < 2:
        raise SetupError("Give at least two run folders, the baseline first.")
    if (replicas := given.tested_replicas) and (len(replicas) != len(folders) or 1 not in replicas):
        raise SetupError(
            f"--tested-replicas takes a count for each of the {len(folders)} runs, in their "
            "order, and one of them must be 1."
        )
    entries = [read_entry(f, name) for f, name in zip(folders, _names(folders), strict=True)]
    declared = tuple(entry.settings.tested_replicas for entry in entries)
    if not replicas and min(declared) == 1 < max(declared):
        replicas = declared
    comparison = compare(entries, given.tolerance, replicas or ())
    if given.format == "json":
        whole = msgspec.to_builtins(comparison) | {"summaries": [e.summary for e in entries]}
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(whole)) + b"\n")
    elif given.format == "markdown":
        sys.stdout.buffer.write(comparison_markdown(entries, comparison).encode() + b"\n")
    else:
        print_comparison(entries, comparison)
    return _EXIT_CODES[comparison.result]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="loadtest compare",
        usage="%(prog)s BASELINE RUN... [FLAGS]",
        description="Set runs side by side. Exits 3 if one is shown to be worse than the first, or "
        "fails where the first passes, and 4 if one looks worse or cannot be compared.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="Run folders.")
    add = partial(add_flag, parser)
    add("--tolerance", "PERCENT", units.percent, "How much worse a figure may be.", "10%")
    about = "How many replicas served each run, for scaling efficiency (else what each was told)."
    add("--tested-replicas", "N,...", units.several(units.whole(1)), about)
    parser.add_argument(
        "--format", choices=("text", "markdown", "json"), default="text", help="Default: text."
    )
    return parser


def _names(folders: list[Path]) -> list[str]:
    """Each folder's own name, with its parent's where that is needed to tell them apart."""
    for depth in (1, 2):
        names = ["/".join(folder.resolve().parts[-depth:]) for folder in folders]
        if len(set(names)) == len(names):
            break
    else:
        names = [f"{place}: {folder.resolve().name}" for place, folder in enumerate(folders, 1)]
    return [name.encode(errors="replace").decode() for name in names]
