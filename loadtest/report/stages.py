"""The tables that have a row a stage, and the errors. Each holds only what applies to the run."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from loadtest.analysis.figures import Cost, Spread, StageFigures, Summary
from loadtest.report.table import Column, Table, measured
from loadtest.report.text import MISSING, load, money, number, percent, size

LATENCIES = {"ttft": "TTFT", "itl": "ITL", "tpot": "TPOT", "e2e": "End to end"}
NOT_A_QUOTE = "* Not a quote: the stage is invalid, or was not shown to meet the SLO."


def stage_tables(summary: Summary) -> list[Table]:
    if not summary.stages:
        return []
    stages = summary.stages
    names = Column("Stage", [stage_name(stage, summary) for stage in stages], words=True)
    signed = summary.verdict.capacity_stage if summary.verdict else None
    marked = next((row for row, stage in enumerate(stages) if stage.index == signed), None)
    costs = _costs(summary)
    unquotable = costs and not all(quotable(stage, summary) for stage in stages)
    tables = [
        ("Throughput", _throughput(summary), ""),
        ("Latency", _latency(summary), ""),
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


def stage_name(stage: StageFigures, summary: Summary) -> str:
    return f"{stage.index + 1}: {load(stage, summary)}"


def stage_numbers(stages: Sequence[StageFigures]) -> str:
    return ", ".join(str(stage.index + 1) for stage in stages)


def result_of(stage: StageFigures) -> str:
    return "invalid" if not stage.valid else stage.slo.result if stage.slo else MISSING


def quotable(stage: StageFigures, summary: Summary) -> bool:
    return result_of(stage) == "pass" if summary.verdict else stage.valid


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
    if summary.kind != "llm":
        return basis
    how = "measured" if pricing.ratio_measured else "assumed"
    return f"{basis} Input:output cost is 1:{pricing.output_cost_ratio:.3g}, {how}."


def cost_columns(
    costs: Sequence[Cost], summary: Summary, show: Callable[[float | None, int], str]
) -> list[Column]:
    """The unit costs that suit the run. `show` gets an amount and its row."""
    tokens = f"Cost per million {_tokens(summary).lower()}"
    wanted = {
        "llm": [
            (tokens, "blended", "per_million_tokens"),
            (tokens, "input", "per_million_input_tokens"),
            (tokens, "output", "per_million_output_tokens"),
        ],
        "embeddings": [(tokens, "input", "per_million_tokens")],
    }.get(summary.kind, [])
    if summary.kind == "vision" or any(cost.per_thousand_images for cost in costs):
        wanted.append(("Cost per", "1,000 images", "per_thousand_images"))
    if summary.kind != "llm" or summary.verdict:
        wanted.append(("Cost per", "request", "per_request"))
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
    stages, tokens = summary.stages, f"{_tokens(summary)}/s"
    columns = []
    if any(stage.role != "load" for stage in stages):
        columns.append(Column("Role", [stage.role for stage in stages], words=True))
    columns += [
        _column(stages, "Requests", "ok", "requests.ok", _count),
        _column(stages, "Requests", "failed", "requests.failed", _count),
    ]
    if any(stage.requests.cancelled for stage in stages):
        columns.append(_column(stages, "Requests", "cancelled", "requests.cancelled", _count))
    columns.append(_column(stages, "Requests", "per s", "requests_per_s"))
    if summary.kind != "vision":
        columns.append(_column(stages, tokens, "input", "input_tokens_per_s"))
    if summary.kind == "llm":
        columns.append(_column(stages, tokens, "output", "output_tokens_per_s"))
    if summary.kind == "vision" or any(stage.images_per_s for stage in stages):
        columns.append(_column(stages, "", "Images/s", "images_per_s"))
    if any(stage.requests.failed for stage in stages):
        columns.append(Column("rate", [percent(failure_rate(s)) for s in stages], "Failure"))
    if "shared-prefix" in summary.flags or any(stage.cache_hit_rate for stage in stages):
        columns.append(_column(stages, "Cache", "hits", "cache_hit_rate", percent))
    if any(stage.accuracy for stage in stages):
        shares = [percent(s.accuracy.share if s.accuracy else None) for s in stages]
        columns.append(Column("Accuracy" if summary.kind == "vision" else "Match", shares))
    if summary.verdict:
        columns.append(Column("SLO", [result_of(stage) for stage in stages], words=True))
    elif not all(stage.valid for stage in stages):
        states = ["valid" if stage.valid else "invalid" for stage in stages]
        columns.append(Column("State", states, words=True))
    return columns


def failure_rate(stage: StageFigures) -> float | None:
    started = stage.requests.ok + stage.requests.failed + stage.requests.cancelled
    return stage.requests.failed / started if started else None


def _latency(summary: Summary) -> list[Column]:
    stages = summary.stages
    columns = []
    for metric in LATENCIES if summary.kind == "llm" else ["e2e"]:
        columns += percentiles(LATENCIES[metric], [getattr(s, f"{metric}_ms") for s in stages])
    if any(
        s.first_answer_ms and s.ttft_ms and s.first_answer_ms.mean > 1.01 * s.ttft_ms.mean
        for s in stages
    ):
        columns += percentiles("First answer", [stage.first_answer_ms for stage in stages])
    return columns


def _achieved(summary: Summary) -> list[Column]:
    stages = summary.stages
    thinking = any((s.mean_users or 0) > 1.1 * s.achieved_concurrency + 0.1 for s in stages)
    visits = any((stage.requests_per_visit or 1) > 1 for stage in stages)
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
    # For an LLM, the cost of a request is shown where it is quoted: with the verdict.
    return [c for c in columns if summary.kind != "llm" or c.name != "request"]
