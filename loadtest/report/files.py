"""The report files of a run folder."""

from pathlib import Path

from loadtest.analysis.figures import Summary
from loadtest.runs.folder import write_json


def write_reports(folder: Path, summary: Summary) -> str | None:
    """Returns what went wrong, if they could not all be written."""
    try:
        write_json(folder / "summary.json", summary)
    except OSError as error:
        return (
            f"The reports could not be written: {error.strerror}. "
            f"Put that right, then run: loadtest report {folder}"
        )
    return None
