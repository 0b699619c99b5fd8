"""`loadtest budget PLAN.toml`: turn measured capacity into a budget."""

import argparse
import io
import sys
from pathlib import Path

from loadtest.files.toml import read_toml
from loadtest.tools.budget import render
from loadtest.tools.budget.totals import make_budget
from loadtest.verdict.summary import EXIT_MISSED, EXIT_OK

_PLAIN = {"markdown": render.as_markdown, "csv": render.as_csv, "json": render.as_json}
_PAGE = "a page to sign, with break-even charts: add '> budget.html'"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loadtest budget",
        description="Cost a plan, showing every assumption. Exits 3 if it is over its limit.",
        allow_abbrev=False,
    )
    parser.add_argument("plan", metavar="PLAN.toml", help="'loadtest init' writes an example.")
    forms = parser.add_mutually_exclusive_group()
    for name in (*_PLAIN, "html"):
        what = name if name in _PLAIN else _PAGE
        forms.add_argument(
            f"--{name}", dest="form", action="store_const", const=name, help=f"Print it as {what}."
        )
    given = parser.parse_args(argv)
    budget = make_budget(read_toml(given.plan), Path(given.plan).expanduser())
    if isinstance(sys.stdout, io.TextIOWrapper):  # a rupee sign must survive any locale
        sys.stdout.reconfigure(encoding="utf-8" if given.form else None, errors="replace")
    if given.form == "html":
        sys.stdout.write(render.as_html(budget, Path(given.plan).name))
    elif given.form:
        sys.stdout.write(_PLAIN[given.form](budget))
    else:
        render.print_budget(budget)
    if any(case.monthly and case.monthly.over_limit for case in budget.every_case.values()):
        print("loadtest: The total is over the plan's monthly_limit.", file=sys.stderr)
        return EXIT_MISSED
    return EXIT_OK
