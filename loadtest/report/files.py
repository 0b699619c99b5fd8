"""The report files of a run folder."""

from contextlib import suppress
from pathlib import Path

from loadtest.figures.schema import Summary
from loadtest.report.junit import junit_xml
from loadtest.report.markdown import markdown_report
from loadtest.report.page import render
from loadtest.report.record import commands
from loadtest.report.sections import sections
from loadtest.report.sign_off import Lead
from loadtest.report.spreadsheet import stages_csv
from loadtest.runs.folder import Reader, write_json, write_whole
from loadtest.runs.sample import Sample
from servers.errors import SetupError


def write_reports(folder: Path, summary: Summary, out: Path | None = None) -> str | None:
    """Into the run's `folder`, or else `out`. Returns what went wrong, if anything did."""
    out = out or folder
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / "summary.json", summary)
        write_whole(out / "stages.csv", stages_csv(summary).encode())
        write_whole(out / "junit.xml", junit_xml(lead := Lead(summary)))
        parts = list(sections(summary, _samples(folder), commands(folder, summary)))
        write_whole(out / "report.md", markdown_report(lead, parts).encode())
        page = render("report.html", lead=lead, notices=lead.notices, sections=parts)
        write_whole(out / "report.html", page.encode())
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
