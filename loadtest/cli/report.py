"""`loadtest report RUN`: rebuild the reports from the records, or judge and price them anew."""

import argparse
from pathlib import Path

from loadtest.analysis.summary import exit_code, summarise
from loadtest.config.options import SIGN_OFF, help_text
from loadtest.report.files import write_reports
from loadtest.report.terminal import print_summary
from servers.errors import SetupError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loadtest report",
        usage="%(prog)s RUN [FLAGS]",
        description="Rebuild a run's reports. A flag left out takes the value it had at the run.",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="The run folder.")
    for option in SIGN_OFF:
        parser.add_argument(f"--{option.name}", metavar=option.metavar, help=help_text(option))
    given = parser.parse_args(argv)
    changes = {o.name: text for o in SIGN_OFF if (text := getattr(given, o.field)) is not None}
    summary = summarise(given.run, changes)
    failure = write_reports(given.run, summary)
    print_summary(summary, given.run)
    if failure:
        raise SetupError(failure)
    return exit_code(summary)
