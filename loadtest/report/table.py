"""Tables, facts and sections as plain text, which the terminal, Markdown and HTML each lay out."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from loadtest.report.plot import Chart
from loadtest.report.text import MISSING


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    group: str = ""  # a heading shared with its neighbours
    words: bool = False  # set to the left and free to wrap, which figures never are


@dataclass(frozen=True)
class Cell:
    """One row's part of a `Column`."""

    name: str
    text: str
    group: str = ""
    words: bool = False
    shown: bool | None = None  # whether it calls for its column; by default, if it was measured


@dataclass(frozen=True)
class Table:
    """The first column names the rows."""

    title: str
    columns: list[Column]
    note: str = ""
    marked_row: int | None = None  # the stage that is signed for, or a total

    def __bool__(self) -> bool:
        """Whether it holds more than the rows' names."""
        return len(self.columns) > 1

    @classmethod
    def of(
        cls, title: str, rows: Iterable[Iterable[Cell]], note: str = "", marked: int | None = None
    ) -> "Table":
        """Every row gives the same cells. A column is left out if no row calls for it."""
        columns: list[Column] = []
        for cells in zip(*rows, strict=True):
            if not columns or any(c.text != MISSING if c.shown is None else c.shown for c in cells):
                top, texts = cells[0], [cell.text for cell in cells]
                columns.append(Column(top.name, texts, top.group, top.words or not columns))
        return cls(title, columns, note, marked)

    @classmethod
    def of_rows(
        cls,
        title: str,
        headings: Sequence[str],
        rows: Sequence[Sequence[str]],
        note: str = "",
        marked_row: int | None = None,
    ) -> "Table":
        """A table whose rows each hold a name and then figures."""
        columns = [
            Column(heading, [row[at] for row in rows], words=at == 0)
            for at, heading in enumerate(headings)
        ]
        return cls(title, columns, note, marked_row)

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    @property
    def groups(self) -> list[list[Column]]:
        runs = itertools.groupby(self.columns, lambda column: column.group or id(column))
        return [list(columns) for _, columns in runs]


@dataclass(frozen=True)
class Fact:
    name: str
    value: str
    detail: str = ""

    @property
    def in_full(self) -> str:
        return f"{self.value} ({self.detail})" if self.detail else self.value

    def __str__(self) -> str:
        return f"{self.name}: {self.in_full}"


@dataclass(frozen=True)
class Section:
    """A titled part of a report. Only the HTML page has those with charts."""

    title: str
    paragraphs: Sequence[str] = ()
    facts: Sequence[Fact] = ()
    facts_beside: Sequence[Fact] = ()  # a second list, which the page sets next to the first
    bullets: Sequence[str] = ()
    tables: Sequence[Table] = ()
    charts: Sequence[Chart] = ()
    commands: Sequence[str] = ()
    anchor: str = ""  # its id on the page
