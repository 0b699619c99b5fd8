"""One run, as a comparison reads it."""

from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from loadtest.config.settings import Settings, parse_settings
from loadtest.figures.schema import Summary
from loadtest.runs.folder import Reader
from loadtest.verdict.summary import as_last_judged


@dataclass(frozen=True)
class Entry:
    name: str
    folder: Path
    summary: Summary
    settings: Settings
    digests: dict[str, str]  # of the files that it read

    def has_slo_of(self, other: "Entry") -> bool:
        """However each limit is spelt."""
        old, new = ({structs.replace(x, text="") for x in e.settings.slo} for e in (self, other))
        return old == new

    def judged_like(self, other: "Entry") -> "Entry":
        """The same records under the other run's SLO, spelt as it is there."""
        if self.settings.slo == other.settings.slo:
            return self
        slo = other.summary.flags["slo"]
        return replace(self, summary=as_last_judged(self.folder, {"slo": slo}))


def read_entry(folder: Path, name: str) -> Entry:
    """Derived again from the records, as it was last judged and priced. Nothing is written."""
    run, summary = Reader(folder).run(), as_last_judged(folder)
    return Entry(name, folder, summary, parse_settings(summary.flags, run.resolved), run.digests)
