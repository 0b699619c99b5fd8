"""The result on one screen."""

from pathlib import Path

from loadtest.analysis.figures import Summary
from loadtest.report import details, sign_off
from loadtest.report.screen import STYLES, Screen
from loadtest.report.stages import error_table, stage_tables
from loadtest.report.text import MISSING

_MOST_GROUPS = 12


def print_summary(summary: Summary, folder: Path) -> None:
    screen = Screen()
    screen.say(label=f"{summary.scenario}: {sign_off.subject(summary)}")
    if starts := [f"{fact.name} {fact.value}." for fact in sign_off.starts(summary)]:
        screen.say(" ".join(starts))
    for word, text in sign_off.notices(summary):
        screen.say(text, f"{word}:", "yellow")

    for table in stage_tables(summary):
        screen.table(table)
    for table in details.breakdowns(summary, every_stage=False):
        screen.table(table, _MOST_GROUPS)
    if errors := error_table(summary):
        screen.table(errors, _MOST_GROUPS)
    # A search is meant to have stages that fail.
    if not details.is_search(summary) and (reasons := details.reasons_table(summary)):
        screen.table(reasons)
    _print_verdict(screen, summary)

    screen.say()
    for warning in sign_off.warnings(summary):
        screen.say(warning, "Warning:", "yellow")
    # Without its page, the folder still holds the records that `loadtest report` needs.
    page = folder / "report.html"
    screen.path(*(("Report:", page) if page.is_file() else ("Run folder:", folder)))


def _print_verdict(screen: Screen, summary: Summary) -> None:
    result, reason = sign_off.outcome(summary)
    if result == "measured":
        return
    screen.say()
    simulated = " (simulated)" if summary.server.simulated else ""
    screen.say(reason, f"{result.upper()}{simulated}:", STYLES[result])
    for fact in sign_off.headline(summary):
        if fact.value != MISSING or (fact.detail and summary.complete):
            detail = f" ({fact.detail})" if fact.detail else ""
            screen.say(f"{fact.name + ':':14}{fact.value}{detail}")
    if hints := sign_off.hints(summary):
        screen.say(hints)
    if working := sign_off.fleet_working(summary):
        screen.say(working)
    for table in sign_off.money_tables(summary):
        screen.table(table)
