"""A budget as terminal text, Markdown, CSV or JSON. The plan's own words stay text in each."""

import csv
import io
import re

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from loadtest.budget.figures import Budget
from loadtest.budget.tables import Cell, notes, tables
from loadtest.report.text import plain


def as_json(budget: Budget) -> str:
    return msgspec.json.format(msgspec.json.encode(budget)).decode() + "\n"


def as_markdown(budget: Budget) -> str:
    def escaped(cell: Cell) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", _text(cell))

    parts = ["# Budget"]
    parts += [f"> **Warning:** {escaped(note)}" for note in notes(budget, lambda c: c.warnings)]
    for table in tables(budget):
        rows = [f"| {' | '.join(map(escaped, row))} |" for row in table]
        rows.insert(1, "|---|" + "--:|" * (len(table[0]) - 1))
        parts.append("\n".join(rows))
    assumed = "\n".join(f"- {escaped(note)}" for note in notes(budget, lambda c: c.assumptions))
    return "\n\n".join([*parts, "## Assumptions", assumed]) + "\n"


def as_csv(budget: Budget) -> str:
    """One figure a row, so that a spreadsheet can filter it or pivot it."""

    def field(cell: Cell) -> str | float | None:
        if not isinstance(cell, str):
            return cell.value
        # A spreadsheet would run text that starts like a formula.
        return re.sub(r"^(?=\s*[=+\-@])", "'", _text(cell))

    rows: list[list[Cell]] = [["table", "row", "column", "value"]]
    rows += [["Warnings", "", "", note] for note in notes(budget, lambda c: c.warnings)]
    for (title, *columns), *body in tables(budget):
        for name, *cells in body:
            rows += [[title, name, *pair] for pair in zip(columns, cells, strict=True)]
    rows += [["Assumptions", "", "", note] for note in notes(budget, lambda c: c.assumptions)]
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(field, row) for row in rows)
    return file.getvalue()


def print_budget(budget: Budget) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 120
    for note in notes(budget, lambda case: case.warnings):
        console.print(Text(f"Warning: {_text(note)}", "yellow"))
    for heading, *body in tables(budget):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, cell in enumerate(heading):
            # Folded, because a figure cut short would be a wrong one.
            table.add_column(
                Text(_text(cell)), justify="right" if index else "left", overflow="fold"
            )
        for row in body:
            style = "bold" if row[0] == "Total" else None
            table.add_row(*(Text(_text(cell)) for cell in row), style=style)
        console.print("", table)
    listed = Table.grid(padding=(0, 1))
    listed.add_column()
    listed.add_column(overflow="fold")
    for note in notes(budget, lambda case: case.assumptions):
        listed.add_row("-", Text(_text(note)))
    console.print(Text("\nAssumptions", "bold"), listed)


def _text(cell: Cell) -> str:
    return plain(cell).replace("\n", " ") if isinstance(cell, str) else cell.text
