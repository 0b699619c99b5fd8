"""The break-even chart: a month's cost of each way to pay, as a service's traffic grows."""

from collections.abc import Sequence

from loadtest.report import text
from loadtest.report.plot import Chart, Point, Series
from loadtest.tools.budget import fleet
from loadtest.tools.budget.figures import Serving, Way
from loadtest.tools.budget.tables import way_name

# Finer steps than this could not be seen, and would only swell the page.
_MOST_STEPS = 150
# The chart reaches this far past the forecast, and past the first break-even.
_PAST_FORECAST, _PAST_BREAK_EVEN = 2, 1.3
# Nearer than this share of the axis, two labels would overlap.
_LABEL_ROOM = 0.2


def break_even_chart(serving: Serving, currency: str | None) -> Chart:
    changes = [rate for rate, _ in _leaders(serving)[1:]]
    reach = max(_PAST_FORECAST * serving.average_rate, _PAST_BREAK_EVEN * min(changes, default=0))
    reach = min(reach, serving.compared_up_to_rps)
    stretches = [stretch for stretch in fleet.growth(serving) if stretch.low_rps < reach]
    # With a single way to pay, its fixed and its scaling fleet are what is left to compare.
    ways = _compared(serving) if len(_compared(serving)) > 1 else serving.ways
    uprights = [(serving.average_rate, "forecast")]
    if changes:
        apart = abs(changes[0] - serving.average_rate) > _LABEL_ROOM * reach
        uprights.append((changes[0], "break-even" if apart else ""))
    return Chart(
        f"A month with tax{f' ({currency})' if currency else ''}",
        "average requests/s",
        [Series(way_name(way), _line(way, serving, stretches, reach)) for way in ways],
        uprights=uprights,
    )


def break_even_words(serving: Serving, currency: str | None) -> list[str]:
    """What the chart shows, a paragraph at a time."""
    ways = _compared(serving)
    if len(ways) < 2:
        return ["Only one way to pay has a price, so there is no break-even."]
    chosen = next(way for way in ways if way.chosen)
    best = min(ways, key=lambda way: (way.monthly_cost, not way.chosen))
    now = f"At the forecast, the cheapest line is {_quoted(best)}"
    if best is not chosen:
        saved = text.money(chosen.monthly_cost - best.monthly_cost, currency)
        now += f", at {saved} a month less than {_quoted(chosen)}"
    words = [f"{now}, which is in the budget.", _as_traffic_changes(serving)]
    least = min(serving.ways, key=lambda way: way.monthly_cost)
    if least.fleet == "scaling" and least.monthly_cost < best.monthly_cost:
        words.append(f"{_quoted(least)} would cost less still, but the plan has no autoscaling.")
    return words


def _as_traffic_changes(serving: Serving) -> str:
    leaders, up_to = _leaders(serving), text.number(serving.compared_up_to_rps)
    if len(leaders) == 1:
        return f"It is the cheapest at every average compared, up to {up_to} requests/s."
    (_, first), (even, _), (settled, last) = leaders[0], leaders[1], leaders[-1]
    between = " The lead then changes hands as replicas are added." if len(leaders) > 2 else ""
    return (
        f"Under an average of {text.number(even)} requests/s, {_quoted(first)} is the cheapest."
        f"{between} From {text.number(settled)} to {up_to}, it is {_quoted(last)}."
    )


def _quoted(way: Way) -> str:
    return f"“{way_name(way)}”"


def _compared(serving: Serving) -> list[Way]:
    return [way for way in serving.ways if way.cheapest_rps is not None]


def _leaders(serving: Serving) -> list[tuple[float, Way]]:
    """Each rate at which a way becomes the cheapest. Of two that tie, the first listed."""
    starts = {low: way for way in reversed(serving.ways) for low, _ in way.cheapest_rps or ()}
    return sorted(starts.items())


def _line(
    way: Way, serving: Serving, stretches: Sequence[fleet.Stretch], reach: float
) -> list[Point]:
    if not way.fleet:
        return [Point(0, 0), Point(reach, way.monthly_cost * reach / serving.average_rate)]
    a_replica = way.monthly_cost / getattr(serving, way.fleet).replicas
    starts: dict[float, float] = {}  # by the fleet's size
    for stretch in stretches:
        starts.setdefault(getattr(stretch, way.fleet), stretch.low_rps)
    steps = list(zip(starts, starts.values(), [*starts.values(), reach][1:], strict=True))
    shown = [*steps[: -1 : len(steps) // _MOST_STEPS + 1], steps[-1]]
    return [Point(rate, size * a_replica) for size, *ends in shown for rate in ends]
