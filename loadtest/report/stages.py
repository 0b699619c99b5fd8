"""The tables that have a row a stage, and the errors. Each holds only what applies to the run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from loadtest import tasks
from loadtest.figures.schema import Cost, Score, Spread, StageFigures, Summary
from loadtest.report.table import Column, Table, measured
from loadtest.report.text import MISSING, counts_visits, load, money, number, percent, size

LATENCIES = {
    "ttft": "TTFT",
    "itl": "ITL",
    "tpot": "TPOT",
    "e2e": "End to end",
    "visit": "Whole visit",
}
# By the field of `Cost` that a task is priced in.
UNIT_COSTS = {
    "per_million_tokens": "million tokens",
    "per_thousand_images": "1,000 images",
    "per_thousand_requests": "1,000 requests",
    "per_request": "request",
    "per_thousand_visits": "1,000 visits",
}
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
        ("Load achieved", _achieved(summary), ""),
        ("Server", _server(summary), ""),
        (
            "Memory and cost" if costs else "Memory",
            _memory(stages) + costs,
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
    """The one that the run's task is priced in, and its name."""
    field = "per_thousand_visits" if _in_visits(summary) else tasks.find(summary.kind).unit_cost
    return f"Cost per {UNIT_COSTS[field]}", getattr(cost, field)


def _in_visits(summary: Summary) -> bool:
    return any(stage.counts_visits for stage in summary.stages)


def work_done(stage: StageFigures, summary: Summary) -> tuple[str, float | None]:
    """The throughput that the run's task is known by, and its name."""
    if _in_visits(summary):
        return "Visits/s", stage.carried_visits_per_s
    work = ("requests", *tasks.find(summary.kind).work)[-1]
    return f"{work.replace('_', ' ').capitalize()}/s", getattr(stage, f"{work}_per_s")


def leads_with_images(summary: Summary) -> bool:
    return tasks.find(summary.kind).work[-1:] == ("images",)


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
    if tasks.find(summary.kind).prices_output_tokens:
        return f"{basis} --measure-cost-split would price input and output tokens apart."
    return basis


def cost_columns(
    costs: Sequence[Cost], summary: Summary, show: Callable[[float | None, int], str]
) -> list[Column]:
    """The unit costs that suit the run. `show` gets an amount and its row."""
    task, tokens = tasks.find(summary.kind), f"Cost per million {_tokens(summary).lower()}"
    fields = [task.unit_cost]
    wanted = []
    if task.prices_output_tokens:
        fields = [field for field in fields if field != "per_million_tokens"]
        wanted = [
            (tokens, "blended", "per_million_tokens"),
            (tokens, "input", "per_million_input_tokens"),
            (tokens, "output", "per_million_output_tokens"),
        ][: 3 if any(cost.per_million_output_tokens for cost in costs) else 1]
    if any(cost.per_thousand_images for cost in costs):
        fields.append("per_thousand_images")
    if "per_thousand_requests" not in fields:
        fields.append("per_request")
    if _in_visits(summary):
        fields = [field for field in fields if "request" not in field]
    if counts_visits(summary):
        fields.append("per_thousand_visits")
    wanted += [("Cost per", UNIT_COSTS[field], field) for field in dict.fromkeys(fields)]
    return [
        Column(name, [show(getattr(cost, field), row) for row, cost in enumerate(costs)], group)
        for group, name, field in wanted
    ]


def percentiles(
    title: str, spreads: Sequence[Spread | None], names: Sequence[str] = ("p50", "p95", "p99")
) -> list[Column]:
    return [
        Column(name, [number(getattr(s, name, None)) for s in spreads], f"{title} ms")
        for name in names
    ]


def _column(
    stages: Sequence[StageFigures], group: str, name: str, path: str, show: Any = number
) -> Column:
    return Column(name, [show(attrgetter(path)(stage)) for stage in stages], group)


def _count(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.0f}"


def _tokens(summary: Summary) -> str:
    estimated = any(stage.tokens_estimated for stage in summary.stages)
    return "Estimated tokens" if estimated else "Tokens"


def _throughput(summary: Summary) -> list[Column]:
    stages, task = summary.stages, tasks.find(summary.kind)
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
    if _in_visits(summary):
        columns.append(_column(stages, "Visits", "per s", "carried_visits_per_s"))
    tokens = f"{_tokens(summary)}/s"
    for work, group, name in (
        ("input_tokens", tokens, "input"),
        ("output_tokens", tokens, "output"),
        ("images", "", "Images/s"),
    ):
        column = _column(stages, group, name, f"{work}_per_s")
        columns += [column] if work in task.work else measured([column])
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
            _column(stages, "", task.quality, "accuracy", share_of),
            _column(stages, "Valid", "answers", "valid_answers", share_of),
        ]
    )


def latencies_shown(summary: Summary) -> list[str]:
    """The task's own, any other that was measured, and a visit's if it is not one request's."""
    own = tasks.find(summary.kind).latencies
    shown = [
        metric
        for metric in LATENCIES
        if metric in own or any(getattr(stage, f"{metric}_ms") for stage in summary.stages)
    ]
    limited = any(x.metric == "visit" for s in summary.stages if s.slo for x in s.slo.limits)
    return [metric for metric in shown if metric != "visit" or limited or counts_visits(summary)]


def _latency(summary: Summary) -> list[Column]:
    stages = summary.stages
    columns = []
    for metric in latencies_shown(summary):
        columns += percentiles(LATENCIES[metric], [getattr(s, f"{metric}_ms") for s in stages])
    if reasons_first(summary):
        columns += percentiles("First answer", [stage.first_answer_ms for stage in stages])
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


def _server(summary: Summary) -> list[Column]:
    stages = summary.stages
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


def _memory(stages: Sequence[StageFigures]) -> list[Column]:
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
    crowded = tasks.find(summary.kind).prices_output_tokens
    return [column for column in columns if not (crowded and column.name == "request")]
