"""The parts of a report that only some runs have. Every format shows them in this order."""

from loadtest.figures.schema import Summary
from loadtest.report import prediction, quality, sweep, targets
from loadtest.report.table import Section

_SECTIONS = (
    targets.section,
    quality.section,
    sweep.section,
    prediction.autoscaler_section,
    prediction.section,
)


def sections(summary: Summary) -> list[Section]:
    return [section for make in _SECTIONS if (section := make(summary))]
