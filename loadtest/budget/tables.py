"""A budget laid out as tables, the same for the terminal, Markdown and CSV."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from loadtest.budget.figures import Budget, Case, Serving, Statement, Way
from loadtest.report import text

T = TypeVar("T")
_NAMES = {"on_demand": "on-demand", "api": "hosted API"}


@dataclass(frozen=True)
class Figure:
    """A spreadsheet gets the value, and a reader the text."""

    value: float | None
    text: str


Cell = str | Figure
Row = list[Cell]
Table = list[Row]  # the first row is the heading, and its first cell the title


def tables(budget: Budget) -> Iterator[Table]:
    cases, currency = budget.cases or {"": budget}, budget.currency
    unit = f" ({currency})" if currency else ""
    monthly = {name: case.monthly for name, case in cases.items()}
    if any(monthly.values()):
        rows = _statement(monthly, currency)
        if any(m and m.limit is not None for m in monthly.values()):
            rows.append(_row("Monthly limit", monthly, lambda m: _amount(m.limit, currency)))
            words = {True: "OVER", False: "within"}
            rows.append(
                _row(
                    "Against it", monthly, lambda m: "" if m.limit is None else words[m.over_limit]
                )
            )
        yield [[f"A month{unit}", *cases], *rows]
    for service in dict.fromkeys(name for case in cases.values() for name in case.serving):
        serving = {name: case.serving.get(service) for name, case in cases.items()}
        yield [[f"Fleet: {service}", *cases], *_fleet(serving)]
        for name, one in serving.items():
            if one:
                yield _ways(", ".join(filter(None, [service, name])), one, currency)
    training = {name: case.training for name, case in cases.items()}
    if any(training.values()):
        yield [
            [f"Training, paid once: an estimate{unit}", *cases],
            _row("FLOPs a run", training, lambda t: Figure(t.flops, f"{t.flops:.3g}")),
            _row("GPU hours", training, lambda t: Figure(t.gpu_hours, f"{t.gpu_hours:,.2f}")),
            _row("Days", training, lambda t: _number(t.days)),
            *_statement(training, currency),
        ]


def notes(budget: Budget, pick: Callable[[Case], list[str]]) -> list[str]:
    """Warnings or assumptions, each once, naming its cases unless it holds for all."""
    cases = budget.cases or {"": budget}
    holders: dict[str, list[str]] = {}
    for name, case in cases.items():
        for note in dict.fromkeys(pick(case)):
            holders.setdefault(note, []).append(name)
    return [
        note if len(names) == len(cases) else f"({', '.join(names)}) {note}"
        for note, names in sorted(holders.items(), key=lambda item: len(item[1]) < len(cases))
    ]


def _row(title: str, columns: Mapping[str, T | None], cell: Callable[[T], Cell]) -> Row:
    return [title, *(cell(column) if column else _number(None) for column in columns.values())]


def _statement(columns: Mapping[str, Statement | None], currency: str | None) -> list[Row]:
    def line(name: str) -> Row:
        def amount(statement: Statement) -> Figure:
            found = [line.amount for line in statement.lines if line.name == name]
            return _amount(round(sum(found), 2) if found else None, currency)

        return _row(name, columns, amount)

    names = dict.fromkeys(line.name for s in columns.values() if s for line in s.lines)
    return [
        *map(line, names),
        _row("Subtotal", columns, lambda s: _amount(s.subtotal, currency)),
        _row("Contingency", columns, lambda s: _amount(s.contingency, currency)),
        _row("Tax", columns, lambda s: _amount(s.tax, currency)),
        _row("Total", columns, lambda s: _amount(s.total, currency)),
    ]


def _fleet(columns: Mapping[str, Serving | None]) -> list[Row]:
    def source(serving: Serving) -> str:
        return "SIMULATED" if serving.simulated else "measured" if serving.run else "NOT MEASURED"

    return [
        _row("Capacity, requests/s a replica", columns, lambda s: _number(s.capacity_rps)),
        _row("Capacity is", columns, source),
        _row("Peak, requests/s", columns, lambda s: _number(s.peak_rate)),
        _row("Average, requests/s", columns, lambda s: _number(s.average_rate)),
        _row("Fixed fleet, replicas", columns, lambda s: _number(s.fixed.replicas)),
        _row("Fixed fleet, utilisation", columns, lambda s: _share(s.fixed.utilisation)),
        _row("Scaling fleet, mean replicas", columns, lambda s: _number(s.scaling.replicas)),
        _row("Scaling fleet, utilisation", columns, lambda s: _share(s.scaling.utilisation)),
        _row("In the budget", columns, lambda s: next(_name(w) for w in s.ways if w.chosen)),
    ]


def _ways(title: str, serving: Serving, currency: str | None) -> Table:
    def unit_costs(way: Way) -> dict[str, float]:
        costs = {
            "A request": way.per_request,
            "1M tokens": way.per_million_tokens,
            "1,000 images": way.per_thousand_images,
        }
        return {name: cost for name, cost in costs.items() if cost is not None}

    table: Table = [[f"Ways to pay: {title}", "A month, with tax", *unit_costs(serving.ways[0])]]
    for way in serving.ways:
        each = [Figure(cost, text.money(cost, currency)) for cost in unit_costs(way).values()]
        table.append([_name(way), _amount(way.monthly_cost, currency), *each])
    if len({way.way for way in serving.ways}) > 1:
        table[0].append("Cheapest at mean requests/s")
        for row, way in zip(table[1:], serving.ways, strict=True):
            row.append(_ranges(way.cheapest_rps, serving.compared_up_to_rps))
    return table


def _ranges(ranges: list[tuple[float, float]] | None, up_to: float) -> str:
    if not ranges:
        return "not compared" if ranges is None else "never"
    spans = [
        f"{text.number(low)} to {text.number(high)}{'+' if high == up_to else ''}"
        for low, high in ranges
    ]
    if len(spans) > 3:
        spans[1:-1] = [f"{len(spans) - 2} more ranges"]
    return ", ".join(spans)


def _name(way: Way) -> str:
    name = _NAMES.get(way.way, way.way)
    return f"{name}, {way.fleet}" if way.way in ("on_demand", "spot") else name


def _amount(value: float | None, currency: str | None) -> Figure:
    shown = text.money(value, currency, exact=True)
    # Cents on every line, so that the points of a column line up.
    return Figure(value, shown if value is None or "." in shown else f"{shown}.00")


def _number(value: float | None) -> Figure:
    return Figure(value, text.MISSING if value is None else f"{value:,.6g}")


def _share(value: float) -> Figure:
    return Figure(value, text.percent(value))
