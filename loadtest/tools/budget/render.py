"""A budget in each of its forms. The report's renderers lay it out, and keep users' words text."""

import msgspec

from loadtest.report import markdown, page
from loadtest.report.screen import Screen
from loadtest.report.spreadsheet import csv_text
from loadtest.tools.budget import headline
from loadtest.tools.budget.chart import break_even_chart, break_even_words
from loadtest.tools.budget.figures import Budget
from loadtest.tools.budget.tables import Cell, notes, sheets


def as_json(budget: Budget) -> str:
    # msgspec does not know the plan's own kinds of number, which are floats.
    return msgspec.json.format(msgspec.json.encode(budget, enc_hook=float)).decode() + "\n"


def as_markdown(budget: Budget) -> str:
    parts = [
        "# Budget",
        *(f"> **Warning:** {markdown.escaped(note)}" for note in notes(budget, "warnings")),
        *(markdown.markdown_table(sheet.table) for _, sheet in sheets(budget)),
        "## Assumptions",
        markdown.bullets(notes(budget, "assumptions")),
    ]
    return "\n\n".join(parts) + "\n"


def as_csv(budget: Budget) -> str:
    """One figure a row, so that a spreadsheet can filter it or pivot it."""
    rows: list[list[Cell]] = [["table", "row", "column", "value"]]
    rows += [["Warnings", "", "", note] for note in notes(budget, "warnings")]
    for _, sheet in sheets(budget):
        for name, *cells in sheet.rows:
            rows += [[sheet.title, name, *pair] for pair in zip(sheet.headings, cells, strict=True)]
    rows += [["Assumptions", "", "", note] for note in notes(budget, "assumptions")]
    values = ([cell if isinstance(cell, str) else cell.value for cell in row] for row in rows)
    return csv_text(values, line_end="\n")


def as_html(budget: Budget, plan_name: str) -> str:
    return page.render(
        "budget.html",
        plan_name=plan_name,
        currency=budget.currency,
        notices=list(headline.notices(budget)),
        tiles=list(headline.tiles(budget)),
        sheets=sheets(budget),
        break_even_chart=break_even_chart,
        break_even_words=break_even_words,
        warnings=notes(budget, "warnings"),
        assumptions=notes(budget, "assumptions"),
    )


def print_budget(budget: Budget) -> None:
    screen = Screen()
    for note in notes(budget, "warnings"):
        screen.say(note, label="Warning:", style="yellow")
    for _, sheet in sheets(budget):
        screen.table(sheet.table)
    screen.say()
    screen.say(label="Assumptions")
    screen.bullets(notes(budget, "assumptions"))
