"""A comparison, on the terminal or as Markdown."""

from collections.abc import Callable, Iterator, Sequence

from loadtest.config.measures import of_kind
from loadtest.figures.schema import PER_UNIT, Cost, StageFigures, Summary
from loadtest.report import sign_off, text
from loadtest.report.details import main_stage
from loadtest.report.markdown import bullets, escaped, markdown_table
from loadtest.report.notices import notices, origin
from loadtest.report.screen import STYLES, Screen
from loadtest.report.stages import NOT_A_QUOTE, measures_shown, priced, share_of, stage_money
from loadtest.report.table import Column, Table
from loadtest.report.text import MISSING, money, number, percent, rate, size
from loadtest.tools.comparison.entry import Entry
from loadtest.tools.comparison.images import ImageComparison
from loadtest.tools.comparison.regression import Check, stages_by_load
from loadtest.tools.comparison.runs import Comparison
from loadtest.verdict.capacity import load_of

Row = tuple[str, list[str]]


def print_comparison(entries: Sequence[Entry], comparison: Comparison) -> None:
    screen = Screen()
    for entry in entries:
        screen.say(sign_off.subject(entry.summary), f"{entry.name}:")
    for table in _tables(entries, comparison):
        screen.table(table)
    screen.say()
    for label, words, style in _conclusions(entries, comparison):
        screen.say(words, f"{label}:", style)


def comparison_markdown(entries: Sequence[Entry], comparison: Comparison) -> str:
    said = reversed(list(_conclusions(entries, comparison)))  # a page is read from its top
    blocks = [
        "## Comparison",
        *(f"**{escaped(label)}.** {escaped(words)}" for label, words, _ in said),
        bullets(f"{entry.name}: {sign_off.subject(entry.summary)}" for entry in entries),
        *map(markdown_table, _tables(entries, comparison)),
    ]
    return "\n\n".join(blocks)


def _conclusions(entries: Sequence[Entry], found: Comparison) -> Iterator[tuple[str, str, str]]:
    """Each has a label and a colour, and the result is last. A shared notice is given once."""
    names: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        for notice in notices(entry.summary):
            names.setdefault(notice, []).append(entry.name)
    for (word, words), runs in names.items():
        yield f"{word} ({', '.join(runs)})", words, "yellow"
    for warning in found.warnings:
        yield "Warning", warning, "yellow"
    yield (
        "Cheapest that passes",
        f"{found.cheapest or 'none is named'}. {found.cheapest_reason}",
        "",
    )
    word = "NO REGRESSION" if found.result == "pass" else found.result.upper()
    word += "".join(dict.fromkeys(origin(entry.summary) for entry in entries))
    yield word, found.reason, STYLES[found.result]


def _tables(entries: Sequence[Entry], comparison: Comparison) -> Iterator[Table]:
    def table(title: str, rows: Iterator[Row]) -> Iterator[Table]:
        if shown := [[name, *cells] for name, cells in rows if set(cells) != {MISSING}]:
            note = NOT_A_QUOTE if any(cell.endswith("*") for r in shown for cell in r) else ""
            yield Table.of_rows(title, ["", *(entry.name for entry in entries)], shown, note)

    if settings := comparison.settings:
        columns = [
            Column(entry.name, [texts[at] or MISSING for texts in settings.values()], words=True)
            for at, entry in enumerate(entries)
        ]
        yield Table("Settings that differ", [Column("", list(settings), words=True), *columns])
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
    for unit in dict.fromkeys(v.unit for v in verdicts if v):
        alike = [v if v and v.unit == unit else None for v in verdicts]
        yield f"Capacity, {PER_UNIT[unit]}", [rate(v.capacity if v else None) for v in alike]
        yield f"Fails at, {PER_UNIT[unit]}", [rate(v.capacity_upper if v else None) for v in alike]
    cameras = [v.cameras if v else None for v in verdicts]
    yield "Cameras a replica", [f"{c.per_replica:,}" if c else MISSING for c in cameras]
    yield "Limiting SLO", [(v.limiting if v else None) or MISSING for v in verdicts]
    yield "Replicas", [f"{v.replicas:,}" if v and v.replicas else MISSING for v in verdicts]
    monthly = zip([v.monthly_cost if v else None for v in verdicts], currencies, strict=True)
    yield "Monthly cost", [money(amount, currency, exact=True) for amount, currency in monthly]
    costs = [(v.cost_at_capacity if v else None) or Cost() for v in verdicts]
    for name, amounts in _unit_costs(summaries, costs).items():
        yield f"{name}, at capacity", [*map(money, amounts, currencies)]
    yield "Knee, requests/s", [number(s.sweep.knee_rps if s.sweep else None) for s in summaries]
    yield "Flat out, requests/s", [number(s.sweep.max_rps if s.sweep else None) for s in summaries]
    yield "mAP", [number(s.detection.map if s.detection else None) for s in summaries]
    yield "Cold start, s", [number(summary.server.cold_start_s) for summary in summaries]
    yield from _by_image([run.images for run in comparison.runs])
    efficiencies = [percent(run.scaling_efficiency) for run in comparison.runs]
    yield f"Scaling efficiency, by {comparison.scaling_basis}", efficiencies


def _by_image(pairs: Sequence[ImageComparison | None]) -> Iterator[Row]:
    """Each run against the first, over the images that both answered."""

    def row(show: Callable[[ImageComparison], str], *, graded: bool = True) -> list[str]:
        return [show(pair) if pair and (pair.graded or not graded) else MISSING for pair in pairs]

    def agreement(pair: ImageComparison) -> str:
        if pair.agreement_of == "cosine" and pair.agreement is not None:
            return f"cosine {pair.agreement:.4f} over {pair.items:,}"
        of = "of the boxes in" if pair.agreement_of == "boxes" else "of"
        return f"{percent(pair.agreement)} {of} {pair.items:,}"

    def accuracy(pair: ImageComparison) -> str:
        if pair.share is None:
            return MISSING
        return f"{percent(pair.share)}, from {percent(pair.baseline_share)}"

    def finding(pair: ImageComparison) -> str:
        return "worse" if pair.shown_worse else "better" if pair.shown_better else "not told apart"

    yield "Same answer as the first", row(agreement, graded=False)
    yield "Accuracy on the same images", row(accuracy)
    yield "Images that got worse", row(lambda pair: f"{pair.worse:,} of {pair.graded:,}")
    yield "Images that got better", row(lambda pair: f"{pair.better:,} of {pair.graded:,}")
    yield "Image by image", row(finding)


def _unit_costs(
    summaries: Sequence[Summary], costs: Sequence[Cost]
) -> dict[str, list[float | None]]:
    """Each run's, in the unit of each."""
    return {
        f"Cost per {priced(Cost(), s.unit_cost, s)[0]}": [
            priced(c, s.unit_cost, s)[1] for c in costs
        ]
        for s in summaries
    }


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

    def name_of(stage: StageFigures | None, summary: Summary) -> str:
        return text.load(stage, summary) + " (invalid)" * (not stage.valid) if stage else MISSING

    yield "Load", [*map(name_of, stages, summaries)]
    yield "Requests/s", row(lambda s: number(s.requests_per_s))
    work = (m for each in summaries for m in of_kind(each.measures, "work")[-1:])
    for measure in dict.fromkeys(work):
        yield (
            f"{text.heading(measure)}/s",
            [number(s.per_s(measure) if s else None) for s in stages],
        )
    for measure in {m.name: m for each in summaries for m in measures_shown(each)}.values():
        spreads, scale = [s and s.spread_of(measure) for s in stages], text.scale_of(measure)
        for name in ("p50", "p95"):
            title = ", ".join(filter(None, [f"{measure.title} {name}", measure.unit]))
            yield title, [number(getattr(s, name) * scale if s else None) for s in spreads]
    yield "Failure rate", row(lambda s: percent(s.failure_rate))
    yield summaries[0].measure("accuracy").title, row(lambda s: share_of(s.accuracy))
    yield "Valid answers", row(lambda s: share_of(s.valid_answers))
    yield "Peak RAM", row(lambda s: size(s.memory.peak_rss_bytes))
    yield "Peak GPU memory", row(lambda s: size(s.memory.peak_gpu_bytes))
    yield "Peak KV cache", row(lambda s: percent(s.memory.peak_kv_cache_fraction))
    yield "Joules per token", row(lambda s: number(s.telemetry.joules_per_token))
    yield "Joules per image", row(lambda s: number(s.telemetry.joules_per_image))
    for name, amounts in _unit_costs(summaries, [s.cost if s else Cost() for s in stages]).items():
        each = zip(amounts, stages, summaries, strict=True)
        yield name, [stage_money(amount, s, run) if s else MISSING for amount, s, run in each]


def _changes(baseline: Summary, comparison: Comparison) -> Table | None:
    found = [
        (run.name, check)
        for run in comparison.runs
        for check in run.checks
        if check.finding != "within tolerance"
    ]
    if not found:
        return None
    loads = {stage.index: f" at {text.load(stage, baseline)}" for stage in baseline.stages}

    def figure(check: Check) -> str:
        return check.title + ("" if check.stage is None else loads[check.stage])

    def amount(check: Check, value: float | None) -> str:
        return text.in_unit(value, {"share": "%", "per_s": ""}.get(check.unit, check.unit))

    columns = [
        Column("Figure", [figure(check) for _, check in found], words=True),
        Column("Baseline", [amount(check, check.baseline) for _, check in found]),
        Column("This run", [amount(check, check.value) for _, check in found]),
        Column("Finding", [check.finding for _, check in found], words=True),
    ]
    if len(comparison.runs) > 2:
        columns.insert(1, Column("Run", [name for name, _ in found], words=True))
    return Table(
        f"Worse than the baseline (the tolerance is {percent(comparison.tolerance)})", columns
    )
