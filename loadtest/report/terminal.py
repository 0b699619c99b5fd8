"""The result on one screen."""

from collections.abc import Sequence
from pathlib import Path

from loadtest.figures.schema import Summary
from loadtest.report import bill, details, notices, record, sign_off, sweep
from loadtest.report.screen import STYLES, Screen
from loadtest.report.sections import sections
from loadtest.report.stages import error_table, other_models_table, stage_tables
from loadtest.report.table import Fact, Section
from loadtest.verdict.summary import outcome

_MOST_GROUPS = 12


def print_summary(summary: Summary, folder: Path) -> None:
    screen = Screen()
    screen.say(label=f"{summary.scenario}: {sign_off.subject(summary)}")
    if starts := [f"{fact.name} {fact.in_full}." for fact in record.starts(summary)]:
        screen.say(" ".join(starts))
    for word, text in notices.notices(summary):
        screen.say(text, f"{word}:", "yellow")

    for table in stage_tables(summary):
        screen.table(table)
    for table in details.breakdowns(summary, every_stage=False):
        screen.table(table, _MOST_GROUPS)
    for table in filter(None, (error_table(summary), other_models_table(summary))):
        screen.table(table, _MOST_GROUPS)
    # A search is meant to have stages that fail.
    if not details.is_search(summary) and (reasons := details.reasons_table(summary)):
        screen.table(reasons)
    if curve := sweep.curve(summary):
        screen.say()
        for line in curve:
            screen.path("", line)
    _print_verdict(screen, summary)
    for section in sections(summary):
        _print_section(screen, section)

    screen.say()
    for warning in notices.warnings(summary):
        screen.say(warning, "Warning:", "yellow")
    # Without its page, the folder still holds the records that `loadtest report` needs.
    page = folder / "report.html"
    screen.path(*(("Report:", page) if page.is_file() else ("Run folder:", folder)))


def _print_verdict(screen: Screen, summary: Summary) -> None:
    result, reason = outcome(summary)
    screen.say()
    # By now the first mention has scrolled away.
    for text in summary.notices:
        screen.say(text, "Check the flags:", "yellow")
    if result != "measured":
        screen.say(reason, f"{result.upper()}{notices.origin(summary)}:", STYLES[result])
    elif origin := notices.origin(summary):
        screen.say(label=f"Result{origin}")
    if summary.complete:
        _print_facts(screen, sign_off.headline(summary))
    for label, text in sign_off.remarks(summary):
        screen.say(text, f"{label}:", "yellow" if label == "Beware" else "")
    if working := bill.fleet_working(summary):
        screen.say(working)
    for table in bill.money_tables(summary):
        screen.table(table)


def _print_section(screen: Screen, section: Section) -> None:
    screen.say()
    screen.say(label=section.title)
    for text in section.paragraphs:
        screen.say(text)
    _print_facts(screen, section.facts)
    for table in section.tables:
        screen.table(table, _MOST_GROUPS)
    for command in section.commands:
        screen.path(" ", command)


def _print_facts(screen: Screen, facts: Sequence[Fact]) -> None:
    width = max((len(fact.name) for fact in facts), default=0) + len(": ")
    for fact in facts:
        screen.say(f"{fact.name + ':':{width}}{fact.in_full}")
