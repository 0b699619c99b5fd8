"""The tables that have a row a stage, and the errors. Each holds only what applies to the run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from loadtest.config.measures import BUILT_IN, Measure, of_kind, own
from loadtest.figures.schema import Cost, Measured, Score, StageFigures, Summary
from loadtest.report.table import Column, Table, measured
from loadtest.report.text import (
    MISSING,
    counts_visits,
    given,
    heading,
    load,
    money,
    number,
    percent,
    scale_of,
    size,
)

# By the field of `Cost` that a task is priced in.
UNIT_COSTS = {
    "per_million_tokens": "million tokens",
    "per_thousand_images": "1,000 images",
    "per_thousand_requests": "1,000 requests",
    "per_request": "request",
    "per_thousand_visits": "1,000 visits",
}
_AMOUNTS = {"60 s": "minute", "3,600 s": "hour"}
NOT_A_QUOTE = "* Not a quote: the stage is invalid, or was not shown to meet the SLO."
_SUCCESSES = "Latencies are those of the requests that succeeded."


def stage_tables(summary: Summary) -> list[Table]:
    if not summary.stages:
        return []
    stages = summary.stages
    names = Column("Stage", [stage_name(stage, summary) for stage in stages], words=True)
    marked = next((row for row, stage in enumerate(stages) if stage is summary.signed_stage), None)
    replicas = summary.terms.tested_replicas
    totals = f"Stages show all {replicas:,} tested replicas together." if replicas > 1 else ""
    costs = _costs(summary)
    unquotable = costs and not all(quotable(stage, summary) for stage in stages)
    tables = [
        ("Throughput", _throughput(summary), totals),
        (
            "Latency",
            _latency(summary),
            _SUCCESSES if any(s.requests.failed for s in stages) else "",
        ),
        ("Own measures", _own(summary), ""),
        ("Load achieved", _achieved(summary), ""),
        ("Server", server_columns(stages), ""),
        (
            "Cost" if summary.targets else "Memory and cost" if costs else "Memory",
            costs if summary.targets else memory_columns(stages) + costs,
            "\n".join([cost_basis(summary) if costs else "", NOT_A_QUOTE if unquotable else ""]),
        ),
    ]
    return [
        Table(title, [names, *columns], note.strip(), marked)
        for title, columns, note in tables
        if columns
    ]


def error_table(summary: Summary) -> Table | None:
    seen: dict[tuple[str, str], list[StageFigures]] = {}
    for stage in summary.stages:
        for kind in stage.errors:
            seen.setdefault((kind, stage.error_messages.get(kind, "")), []).append(stage)
    if not seen:
        return None
    counts = [f"{sum(s.errors[kind] for s in stages):,}" for (kind, _), stages in seen.items()]
    return Table(
        "Errors and timeouts",
        [
            Column("Kind", [kind for kind, _ in seen], words=True),
            Column("Count", counts),
            Column("Stages", [stage_numbers(stages) for stages in seen.values()], words=True),
            Column("First message", [message or MISSING for _, message in seen], words=True),
        ],
    )


def other_models_table(summary: Summary) -> Table | None:
    seen: Counter[str] = Counter()
    for stage in summary.counted_stages:
        seen.update(stage.other_models)
    rows = [(name, f"{count:,}") for name, count in seen.most_common()]
    title = "Replies from a model that was not asked for"
    return Table.of_rows(title, ("Model", "Replies"), rows) if rows else None


def stage_name(stage: StageFigures, summary: Summary) -> str:
    return f"{stage.index + 1}: {load(stage, summary)}"


def stage_numbers(stages: Sequence[StageFigures]) -> str:
    return ", ".join(str(stage.index + 1) for stage in stages)


def result_of(stage: StageFigures) -> str:
    if stage.set_aside:
        return "set aside"
    return "invalid" if not stage.valid else stage.slo.result if stage.slo else MISSING


def quotable(stage: StageFigures, summary: Summary) -> bool:
    return result_of(stage) == ("pass" if summary.verdict else MISSING)


def unit_cost(cost: Cost, summary: Summary) -> tuple[str, float | None]:
    """The one that the run is priced in, and its name."""
    name, amount = priced(cost, _priced_in(summary), summary)
    return f"Cost per {name}", amount


def priced(cost: Cost, unit: str, summary: Summary) -> tuple[str, float | None]:
    """What a price is for, such as "1,000 pages", and that price."""
    if unit in UNIT_COSTS:
        return UNIT_COSTS[unit], cost.per(unit)
    measure, thousand = summary.measure(unit), cost.per(unit)
    much = f"{given(measure.price_per)} {measure.unit}".strip()
    name = f"{_AMOUNTS.get(much, much)}{' of' * bool(measure.unit)} {measure.title.lower()}"
    return name, thousand and thousand * measure.price_per / 1000


def _priced_in(summary: Summary) -> str:
    polls = _in_visits(summary) and summary.unit_cost in UNIT_COSTS
    return "per_thousand_visits" if polls else summary.unit_cost


def _in_visits(summary: Summary) -> bool:
    return any(stage.counts_visits for stage in summary.stages)


def leading_work(summary: Summary) -> Measure | None:
    """What the run is known by, unless that is its requests or its visits."""
    work = of_kind(summary.measures, "work")
    by_visits = _priced_in(summary) == "per_thousand_visits"
    return work[-1] if work and not by_visits else None


def work_done(stage: StageFigures, summary: Summary) -> tuple[str, float | None]:
    """That throughput, and its name."""
    if work := leading_work(summary):
        return f"{heading(work)}/s", stage.per_s(work)
    if _priced_in(summary) == "per_thousand_visits":
        return "Visits/s", stage.carried_visits_per_s
    return "Requests/s", stage.requests_per_s


def headlined_work(summary: Summary) -> Measure | None:
    """People count their traffic in images or in pages, but in requests and not in tokens."""
    work = leading_work(summary)
    return work if work and summary.unit_cost != "per_million_tokens" else None


def prices_tokens_apart(summary: Summary) -> bool:
    return summary.has("output_tokens") and not summary.targets


def share_of(score: Score | None) -> str:
    return percent(score.share if score else None)


def stage_money(amount: float | None, stage: StageFigures, summary: Summary) -> str:
    text = money(amount, summary.pricing.currency if summary.pricing else None)
    return text if amount is None or quotable(stage, summary) else f"{text}*"


def cost_basis(summary: Summary) -> str:
    if not (pricing := summary.pricing):
        return ""
    tax = f"with {percent(pricing.tax)} tax" if pricing.tax else "with no tax added"
    basis = f"Costs are in {pricing.currency or 'the currency of the price'}, {tax}."
    if pricing.currency and not pricing.exchange_rate:
        basis += f" No exchange rate was given, so the price is taken to be in {pricing.currency}."
    if ratio := pricing.output_cost_ratio:
        return f"{basis} Input:output cost is 1:{ratio:.3g}, as measured."
    if prices_tokens_apart(summary):
        return f"{basis} --measure-cost-split would price input and output tokens apart."
    return basis


def cost_columns(
    costs: Sequence[Cost], summary: Summary, show: Callable[[float | None, int], str]
) -> list[Column]:
    """The unit costs that suit the run. `show` gets an amount and its row."""
    tokens = f"Cost per million {_tokens(summary).lower()}"
    fields = [summary.unit_cost, *(m.name for m in own(of_kind(summary.measures, "work")))]
    wanted = []
    if prices_tokens_apart(summary):
        fields = [field for field in fields if field != "per_million_tokens"]
        sides = ["input", "output"] * any(cost.per_million_output_tokens for cost in costs)
        wanted = [(tokens, "blended", "per_million_tokens")]
        wanted += [(tokens, side, f"per_million_{side}_tokens") for side in sides]
    if any(cost.per_thousand_images for cost in costs):
        fields.append("per_thousand_images")
    if "per_thousand_requests" not in fields and not summary.targets:
        fields.append("per_request")
    if _in_visits(summary):
        fields = [field for field in fields if "request" not in field]
    if counts_visits(summary):
        fields.append("per_thousand_visits")
    columns = [
        Column(name, [show(cost.per(field), row) for row, cost in enumerate(costs)], group)
        for group, name, field in wanted
    ]
    for field in dict.fromkeys(fields):
        names, amounts = zip(*(priced(cost, field, summary) for cost in costs), strict=True)
        columns.append(Column(names[0], [*map(show, amounts, range(len(costs)))], "Cost per"))
    return columns


def percentiles(
    measure: Measure, rows: Sequence[Measured], names: Sequence[str] = ("p50", "p95", "p99")
) -> list[Column]:
    spreads, scale = [row.spread_of(measure) for row in rows], scale_of(measure)
    return [
        Column(
            name,
            [number(getattr(s, name) * scale if s else None) for s in spreads],
            heading(measure),
        )
        for name in names
    ]


def _column(
    stages: Sequence[Measured], group: str, name: str, path: str, show: Any = number
) -> Column:
    return Column(name, [show(attrgetter(path)(stage)) for stage in stages], group)


def _count(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.0f}"


def _tokens(summary: Summary) -> str:
    estimated = any(stage.tokens_estimated for stage in summary.stages)
    return "Estimated tokens" if estimated else "Tokens"


def _throughput(summary: Summary) -> list[Column]:
    stages = summary.stages
    # The result comes first, so that it is in view on a narrow screen.
    columns = []
    if summary.verdict:
        columns.append(Column("SLO", [result_of(stage) for stage in stages], words=True))
    elif any(result_of(stage) != MISSING for stage in stages):
        states = [result_of(stage).replace(MISSING, "valid") for stage in stages]
        columns.append(Column("State", states, words=True))
    if any(stage.role != "load" for stage in stages):
        columns.append(Column("Role", [stage.role for stage in stages], words=True))
    columns += [
        _column(stages, "Requests", "ok", "requests.ok", _count),
        _column(stages, "Requests", "failed", "requests.failed", _count),
    ]
    if any(stage.requests.cancelled for stage in stages):
        columns.append(_column(stages, "Requests", "cancelled", "requests.cancelled", _count))
    columns.append(_column(stages, "Requests", "per s", "requests_per_s"))
    if _in_visits(summary) or summary.targets:
        columns.append(_column(stages, "Visits", "per s", "carried_visits_per_s"))
    tokens = f"{_tokens(summary)}/s"
    for work, group, name in (
        ("input_tokens", tokens, "input"),
        ("output_tokens", tokens, "output"),
        ("images", "", "Images/s"),
    ):
        column = _column(stages, group, name, f"{work}_per_s")
        columns += [column] if summary.has(work) else measured([column])
    for measure in own(of_kind(summary.measures, "work")):
        columns.append(
            Column("per s", [number(s.per_s(measure)) for s in stages], heading(measure))
        )
    if any(stage.requests.failed for stage in stages):
        columns.append(_column(stages, "Failure", "rate", "failure_rate", percent))
    for part in ("due", "answered", "dropped"):
        cells = [_count(getattr(stage.frames, part, None)) for stage in stages]
        columns += measured([Column(part, cells, "Frames")])
    if any(stage.warmup_failed for stage in stages):
        columns.append(_column(stages, "Failed in", "warm-up", "warmup_failed", _count))
    if "shared-prefix" in summary.flags or any(stage.cache_hit_rate for stage in stages):
        columns.append(_column(stages, "Cache", "hits", "cache_hit_rate", percent))
    return columns + measured(
        [
            _column(stages, "", summary.measure("accuracy").title, "accuracy", share_of),
            _column(stages, "Valid", "answers", "valid_answers", share_of),
        ]
    )


def measures_shown(summary: Summary) -> list[Measure]:
    """The latencies and own measures that have a figure or a limit, with latencies first.

    A visit's time is among them only if it is not one request's.
    """
    limited = {x.metric for stage in summary.stages if stage.slo for x in stage.slo.limits}
    limited |= {"e2e", *["visit"] * counts_visits(summary)}
    every = {m.name: m for m in (*of_kind(BUILT_IN.values(), "latency"), *own(summary.measures))}
    seen = {
        n for n, m in every.items() if n != "visit" and any(s.spread_of(m) for s in summary.stages)
    }
    shown = (measure for name, measure in every.items() if name in limited | seen)
    return sorted(shown, key=lambda measure: measure.kind != "latency")


def _own(summary: Summary) -> list[Column]:
    others = (measure for measure in measures_shown(summary) if measure.kind != "latency")
    return [c for m in others for c in percentiles(m, summary.stages, ("mean", "p50", "p95"))]


def _latency(summary: Summary) -> list[Column]:
    stages = summary.stages
    latencies = of_kind(measures_shown(summary), "latency")
    columns = [column for measure in latencies for column in percentiles(measure, stages)]
    for name in ("p50", "p95", "p99") if reasons_first(summary) else ():
        cells = [number(getattr(stage.first_answer_ms, name, None)) for stage in stages]
        columns.append(Column(name, cells, "First answer ms"))
    if any(stage.itl_sample for stage in stages):
        columns.append(Column("streams", list(map(_itl_sample, stages)), "ITL sample"))
    return columns


def _itl_sample(stage: StageFigures) -> str:
    sample = stage.itl_sample
    return f"{sample.requests:,} of {sample.of_requests:,}" if sample else "all"


def reasons_first(summary: Summary) -> bool:
    """Whether answers began measurably later than the first token, which was then reasoning."""
    return any(
        s.first_answer_ms and s.ttft_ms and s.first_answer_ms.mean > 1.01 * s.ttft_ms.mean
        for s in summary.stages
    )


def _achieved(summary: Summary) -> list[Column]:
    stages = summary.stages
    thinking = any((s.mean_users or 0) > 1.1 * s.achieved_concurrency + 0.1 for s in stages)
    visits = counts_visits(summary)
    if all(stage.concurrency for stage in stages) and not (thinking or visits):
        return []
    columns = [_column(stages, "Requests", "sent/s", "achieved_rate")]
    columns += measured([_column(stages, "Requests", "goodput/s", "goodput_per_s")])
    columns.append(_column(stages, "Requests", "in flight", "achieved_concurrency"))
    if thinking or visits:
        columns += measured([_column(stages, "Users", "mean", "mean_users")])
    return columns + measured([_column(stages, "Peak", "queue", "telemetry.peak_waiting", _count)])


def server_columns(stages: Sequence[Measured]) -> list[Column]:
    phases = dict.fromkeys(phase for stage in stages for phase in stage.telemetry.phase_ms)
    by_phase = [
        Column(phase, [number(s.telemetry.phase_ms.get(phase)) for s in stages], "Mean time ms")
        for phase in phases
    ]
    return measured(
        [
            *(by_phase if len(by_phase) > 1 else []),
            _column(stages, "Mean", "batch", "telemetry.mean_batch_size"),
            _column(stages, "CPU", "cores", "telemetry.cpu_cores"),
            _column(stages, "GPU", "busy", "telemetry.gpu_utilisation", percent),
            _column(stages, "GPU", "watts", "telemetry.gpu_power_watts"),
            _column(stages, "Joules per", "token", "telemetry.joules_per_token"),
            _column(stages, "Joules per", "image", "telemetry.joules_per_image"),
        ]
    )


def memory_columns(stages: Sequence[Measured]) -> list[Column]:
    def optional() -> Iterator[Column]:
        yield _column(stages, "Peak memory", "GPU", "memory.peak_gpu_bytes", size)
        yield _column(stages, "Peak memory", "KV cache", "memory.peak_kv_cache_fraction", percent)
        yield _column(stages, "", "Preempted", "telemetry.preemptions", _count)

    return [
        _column(stages, "Peak memory", "RAM", "memory.peak_rss_bytes", size),
        *measured(optional()),
    ]


def _costs(summary: Summary) -> list[Column]:
    if not summary.pricing:
        return []
    stages = summary.stages
    columns = cost_columns(
        [stage.cost for stage in stages],
        summary,
        lambda amount, row: stage_money(amount, stages[row], summary),
    )
    # Beside three costs of tokens, that of a request is shown only where it is quoted.
    crowded = prices_tokens_apart(summary)
    return [column for column in columns if not (crowded and column.name == "request")]
