"""A budget in each of its forms. The report's renderers lay it out, and keep users' words text."""

import msgspec

from loadtest.report import markdown, page
from loadtest.report.screen import Screen
from loadtest.report.spreadsheet import csv_text
from loadtest.tools.budget import headline
from loadtest.tools.budget.chart import break_even_chart, break_even_words
from loadtest.tools.budget.figures import Budget
from loadtest.tools.budget.tables import Cell, all_sheets, notes, sheets_by_topic


def as_json(budget: Budget) -> str:
    # msgspec does not know the plan's own kinds of number, which are floats.
    return msgspec.json.format(msgspec.json.encode(budget, enc_hook=float)).decode() + "\n"


def as_markdown(budget: Budget) -> str:
    parts = [
        "# Budget",
        *(f"> **Warning:** {markdown.escaped(note)}" for note in _warnings(budget)),
        *(markdown.markdown_table(sheet.table) for sheet in all_sheets(budget)),
        "## Assumptions",
        markdown.bullets(_assumptions(budget)),
    ]
    return "\n\n".join(parts) + "\n"


def as_csv(budget: Budget) -> str:
    """One figure a row, so that a spreadsheet can filter it or pivot it."""
    rows: list[list[Cell]] = [["table", "row", "column", "value"]]
    rows += [["Warnings", "", "", note] for note in _warnings(budget)]
    for sheet in all_sheets(budget):
        for name, *cells in sheet.rows:
            rows += [[sheet.title, name, *pair] for pair in zip(sheet.headings, cells, strict=True)]
    rows += [["Assumptions", "", "", note] for note in _assumptions(budget)]
    values = ([cell if isinstance(cell, str) else cell.value for cell in row] for row in rows)
    return csv_text(values, line_end="\n")


def as_html(budget: Budget, plan_name: str) -> str:
    topics = sheets_by_topic(budget)
    charts = {
        service: [
            (
                break_even_chart(serving, name or service, budget.currency),
                break_even_words(serving, budget.currency),
            )
            for name, case in budget.every_case.items()
            if (serving := case.serving.get(service))
        ]
        for service in topics.services
    }
    return page.render(
        "budget.html",
        plan_name=plan_name,
        currency=budget.currency,
        notices=list(headline.notices(budget)),
        tiles=list(headline.tiles(budget)),
        topics=topics,
        charts=charts,
        warnings=_warnings(budget),
        assumptions=_assumptions(budget),
    )


def print_budget(budget: Budget) -> None:
    screen = Screen()
    for note in _warnings(budget):
        screen.say(note, label="Warning:", style="yellow")
    for sheet in all_sheets(budget):
        screen.table(sheet.table)
    screen.say()
    screen.say(label="Assumptions")
    screen.bullets(_assumptions(budget))


def _warnings(budget: Budget) -> list[str]:
    return notes(budget, lambda case: case.warnings)


def _assumptions(budget: Budget) -> list[str]:
    return notes(budget, lambda case: case.assumptions)
