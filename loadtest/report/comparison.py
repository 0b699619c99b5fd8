"""A comparison, on the terminal or as Markdown."""

from collections.abc import Callable, Iterator, Sequence

from loadtest.analysis.capacity import load_of
from loadtest.analysis.figures import Cost, StageFigures, Summary
from loadtest.comparison.regression import Check, stages_by_load
from loadtest.comparison.runs import Comparison, Entry
from loadtest.report import sign_off
from loadtest.report.details import main_stage
from loadtest.report.markdown import bullets, escaped, markdown_table
from loadtest.report.screen import STYLES, Screen
from loadtest.report.stages import LATENCIES, NOT_A_QUOTE, failure_rate, stage_money
from loadtest.report.table import Column, Table
from loadtest.report.text import MISSING, load, money, number, percent, rate, size

Row = tuple[str, list[str]]
_UNIT_COSTS = {
    "Cost per million tokens": "per_million_tokens",
    "Cost per 1,000 images": "per_thousand_images",
}
_SHARES = {"failure_rate": "Failure rate", "wrong_answers": "Wrong answers"}
_RATES = {"capacity_rps": "Capacity", "requests_per_s": "Requests/s"}


def print_comparison(entries: Sequence[Entry], comparison: Comparison) -> None:
    screen = Screen()
    for entry in entries:
        screen.say(sign_off.subject(entry.summary), f"{entry.name}:")
    for word, text in _notices(entries):
        screen.say(text, f"{word}:", "yellow")
    for table in _tables(entries, comparison):
        screen.table(table)
    screen.say()
    for warning in comparison.warnings:
        screen.say(warning, "Warning:", "yellow")
    screen.say(_cheapest(comparison), "Cheapest that passes:")
    screen.say(comparison.reason, f"{_word(comparison)}:", STYLES[comparison.result])


def comparison_markdown(entries: Sequence[Entry], comparison: Comparison) -> str:
    blocks = [
        "## Comparison",
        *(f"> **{word}.** {escaped(text)}" for word, text in _notices(entries)),
        f"**{_word(comparison)}.** {escaped(comparison.reason)}",
        f"**Cheapest that passes:** {escaped(_cheapest(comparison))}",
        bullets(f"{entry.name}: {sign_off.subject(entry.summary)}" for entry in entries),
        *map(markdown_table, _tables(entries, comparison)),
    ]
    if comparison.warnings:
        blocks += ["### Warnings", bullets(comparison.warnings)]
    return "\n\n".join(blocks)


def _word(comparison: Comparison) -> str:
    return "NO REGRESSION" if comparison.result == "pass" else comparison.result.upper()


def _cheapest(comparison: Comparison) -> str:
    return f"{comparison.cheapest or 'none is named'}. {comparison.cheapest_reason}"


def _notices(entries: Sequence[Entry]) -> Iterator[tuple[str, str]]:
    names: dict[str, list[str]] = {}
    for entry in entries:
        for word, _ in sign_off.notices(entry.summary):
            names.setdefault(word, []).append(entry.name)
    parts = {"Invalid": "some stages of ", "Estimated": "token counts in "}
    for word, runs in names.items():
        yield word, f"{parts.get(word, '')}{', '.join(runs)}"


def _tables(entries: Sequence[Entry], comparison: Comparison) -> Iterator[Table]:
    def table(title: str, rows: Iterator[Row]) -> Iterator[Table]:
        if shown := [row for row in rows if any(cell != MISSING for cell in row[1])]:
            columns = [
                Column(entry.name, [cells[at] for _, cells in shown])
                for at, entry in enumerate(entries)
            ]
            starred = any(cell.endswith("*") for column in columns for cell in column.cells)
            names = Column("", [name for name, _ in shown], words=True)
            yield Table(title, [names, *columns], NOT_A_QUOTE if starred else "")

    summaries = [entry.summary for entry in entries]
    yield from table("Overall", _overall(summaries, comparison))
    title, stages = _stages_to_show(summaries)
    yield from table(title, _at_one_load(summaries, stages))
    if changes := _changes(summaries[0], comparison):
        yield changes


def _overall(summaries: Sequence[Summary], comparison: Comparison) -> Iterator[Row]:
    verdicts = [summary.verdict for summary in summaries]
    currencies = [summary.pricing.currency if summary.pricing else None for summary in summaries]
    yield "Verdict", [v.result if v else MISSING for v in verdicts]
    yield "Capacity, requests/s", [rate(v.capacity_rps if v else None) for v in verdicts]
    yield "Fails at, requests/s", [rate(v.capacity_upper_rps if v else None) for v in verdicts]
    yield "Limiting SLO", [(v.limiting if v else None) or MISSING for v in verdicts]
    yield "Replicas", [f"{v.replicas:,}" if v and v.replicas else MISSING for v in verdicts]
    monthly = zip([v.monthly_cost if v else None for v in verdicts], currencies, strict=True)
    yield "Monthly cost", [money(amount, currency, exact=True) for amount, currency in monthly]
    costs = [(v.cost_at_capacity if v else None) or Cost() for v in verdicts]
    for name, field in _UNIT_COSTS.items():
        amounts = zip([getattr(cost, field) for cost in costs], currencies, strict=True)
        yield f"{name}, at capacity", [money(amount, currency) for amount, currency in amounts]
    yield "Cold start, s", [number(summary.server.cold_start_s) for summary in summaries]
    yield (
        "Same answer as the first",
        [
            f"{percent(run.agreement)} of {run.items_in_common:,}"
            if run.items_in_common
            else MISSING
            for run in comparison.runs
        ],
    )
    efficiencies = [percent(run.scaling_efficiency) for run in comparison.runs]
    yield f"Scaling efficiency, by {comparison.scaling_basis}", efficiencies


def _stages_to_show(summaries: Sequence[Summary]) -> tuple[str, list[StageFigures | None]]:
    """The heaviest load that all ran, and if possible that none failed."""
    by_load = [stages_by_load(summary) for summary in summaries]
    shared = [key for key in by_load[0] if all(key in stages for stages in by_load)]
    if not shared:
        return "Each at its own load", [main_stage(summary) for summary in summaries]

    def merit(key: tuple[object, ...]) -> tuple[bool, float]:
        judged = [stages[key].slo for stages in by_load]
        return not any(slo and slo.result == "fail" for slo in judged), load_of(by_load[0][key])

    best = max(shared, key=merit)
    return "At the same load", [stages[best] for stages in by_load]


def _at_one_load(
    summaries: Sequence[Summary], stages: Sequence[StageFigures | None]
) -> Iterator[Row]:
    def row(show: Callable[[StageFigures], str]) -> list[str]:
        return [show(stage) if stage else MISSING for stage in stages]

    pairs = list(zip(stages, summaries, strict=True))
    yield (
        "Load",
        [
            load(stage, summary) + ("" if stage.valid else " (invalid)") if stage else MISSING
            for stage, summary in pairs
        ],
    )
    yield "Requests/s", row(lambda s: number(s.requests_per_s))
    yield "Output tokens/s", row(lambda s: number(s.output_tokens_per_s))
    yield "Images/s", row(lambda s: number(s.images_per_s))
    for metric, title in LATENCIES.items():
        spreads = [stage and getattr(stage, f"{metric}_ms") for stage in stages]
        for name in ("p50", "p95"):
            yield f"{title} {name}, ms", [number(getattr(s, name, None)) for s in spreads]
    yield "Failure rate", row(lambda s: percent(failure_rate(s)))
    yield "Accuracy", row(lambda s: percent(s.accuracy.share if s.accuracy else None))
    yield "Peak RAM", row(lambda s: size(s.memory.peak_rss_bytes))
    yield "Peak GPU memory", row(lambda s: size(s.memory.peak_gpu_bytes))
    yield "Peak KV cache", row(lambda s: percent(s.memory.peak_kv_cache_fraction))
    yield "Joules per token", row(lambda s: number(s.telemetry.joules_per_token))
    yield "Joules per image", row(lambda s: number(s.telemetry.joules_per_image))
    for name, field in _UNIT_COSTS.items():
        yield (
            name,
            [
                stage_money(getattr(s.cost, field), s, summary) if s else MISSING
                for s, summary in pairs
            ],
        )


def _changes(baseline: Summary, comparison: Comparison) -> Table | None:
    found = [
        (run.name, check)
        for run in comparison.runs
        for check in run.checks
        if check.finding != "within tolerance"
    ]
    if not found:
        return None
    loads = {stage.index: f" at {load(stage, baseline)}" for stage in baseline.stages}

    def figure(check: Check) -> str:
        metric, _, share = check.figure.partition("_ms.")
        name = (_SHARES | _RATES).get(check.figure) or f"{LATENCIES[metric]} {share}"
        return name + ("" if check.stage is None else loads[check.stage])

    def amount(check: Check, value: float | None) -> str:
        if check.figure in _SHARES:
            return percent(value)
        return number(value) if check.figure in _RATES else f"{number(value)} ms"

    columns = [
        Column("Figure", [figure(check) for _, check in found], words=True),
        Column("Baseline", [amount(check, check.baseline) for _, check in found]),
        Column("This run", [amount(check, check.value) for _, check in found]),
        Column("Finding", [check.finding for _, check in found], words=True),
    ]
    if len(comparison.runs) > 2:
        columns.insert(1, Column("Run", [name for name, _ in found], words=True))
    return Table(f"Worse by more than {percent(comparison.tolerance)}", columns)
