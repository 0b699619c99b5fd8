"""The report files of a run folder."""

from contextlib import suppress
from pathlib import Path

from loadtest.analysis.figures import Summary
from loadtest.report.junit import junit_xml
from loadtest.report.markdown import markdown_report
from loadtest.report.page import html_report
from loadtest.report.record import commands
from loadtest.report.spreadsheet import stages_csv
from loadtest.runs.folder import Reader, write_json, write_whole
from loadtest.runs.sample import Sample
from servers.errors import SetupError


def write_reports(folder: Path, summary: Summary) -> str | None:
    """Returns what went wrong, if they could not all be written."""
    try:
        write_json(folder / "summary.json", summary)
        write_whole(folder / "junit.xml", junit_xml(summary))
        write_whole(folder / "stages.csv", stages_csv(summary).encode())
        repeat = commands(folder, summary)
        write_whole(folder / "report.md", markdown_report(summary, repeat).encode())
        write_whole(folder / "report.html", html_report(summary, _samples(folder), repeat).encode())
    except OSError as error:
        return (
            f"The reports could not be written: {error.strerror}. "
            f"Put that right, then run: loadtest report {folder}"
        )
    return None


def _samples(folder: Path) -> list[Sample]:
    with suppress(SetupError):  # the report is worth having without its memory chart
        return Reader(folder).samples()
    return []
