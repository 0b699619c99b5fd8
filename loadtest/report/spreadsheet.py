"""stages.csv: a row a stage, unrounded. A figure that was not measured is an empty cell."""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import TextIO

import msgspec

from loadtest.config.measures import own
from loadtest.figures.schema import StageFigures, Summary
from loadtest.report.stages import quotable
from loadtest.report.text import plain

# Every run has the same columns, so that files can be stacked. Each is a path into the stage.
_SPREADS = ("ttft_ms", "first_answer_ms", "itl_ms", "tpot_ms", "e2e_ms")
# fmt: off
_FIGURES = (
    "role", "concurrency", "rate", "input_length", "output_length", "seconds", "valid", "abandoned",
    "slo.result", "requests.ok", "requests.failed", "requests.cancelled", "achieved_rate",
    "achieved_concurrency", "requests_per_s", "goodput_per_s", "input_tokens_per_s",
    "output_tokens_per_s", "images_per_s", "tokens_estimated", "input_tokens.mean",
    "output_tokens.mean",
    *(f"{name}.{part}" for name in _SPREADS for part in ("mean", "p50", "p95", "p99", "max")),
    "cache_hit_rate", "accuracy.share", "memory.peak_rss_bytes", "memory.peak_gpu_bytes",
    "memory.peak_kv_cache_fraction", "telemetry.preemptions", "telemetry.mean_batch_size",
    "telemetry.joules_per_token", "telemetry.joules_per_image", "cost.per_million_tokens",
    "cost.per_million_input_tokens", "cost.per_million_output_tokens", "cost.per_thousand_images",
    "cost.per_request",
)
_BEFORE = ("run", "model", "simulated", "complete", "stage")
_AFTER = ("currency", "tax", "cost_is_a_quote", "errors", "warnings")
# Columns are only ever added at the end, so that a script may count them.
_LATER = (
    "set_aside", "failure_rate", "warmup_failed", "carried_rps", "requests_per_visit",
    *(f"visit_ms.{part}" for part in ("mean", "p50", "p95", "p99", "max")),
    "valid_answers.share", "frames.due", "frames.answered", "frames.dropped",
    "cost.per_thousand_requests", "itl_sample.requests", "telemetry.cpu_cores",
)
_LAST = ("other_model_replies", "tested_replicas", "arrivals", "predicted")
# A run's own measures come last.
_OF_A_MEASURE = ("mean", "p50", "p95", "p99", "max", "count", "per_s", "cost_per_thousand")
# fmt: on


def write_csv(file: TextIO, rows: Iterable[Iterable[object]], line_end: str = "\r\n") -> None:
    """Numbers go unrounded, None is an empty cell, and text stays text in a spreadsheet."""
    csv.writer(file, lineterminator=line_end).writerows(map(_cell, row) for row in rows)


def csv_text(rows: Iterable[Iterable[object]], line_end: str = "\r\n") -> str:
    write_csv(file := io.StringIO(), rows, line_end)
    return file.getvalue()


def stages_csv(summary: Summary) -> str:
    heading = [path.replace(".", "_") for path in (*_BEFORE, *_FIGURES, *_AFTER, *_LATER, *_LAST)]
    parts = [(measure.name, part) for measure in own(summary.measures) for part in _OF_A_MEASURE]
    rows = (
        [*_row(s, summary), *(getattr(s.measures.get(name), part, None) for name, part in parts)]
        for s in summary.stages
    )
    return csv_text([heading + [f"measures_{name}_{part}" for name, part in parts], *rows])


def _row(stage: StageFigures, summary: Summary) -> Iterator[object]:
    server, pricing = summary.server, summary.pricing
    yield from (summary.name, server.model, server.simulated, summary.complete, stage.index + 1)
    yield from (_figure(stage, path) for path in _FIGURES)
    if pricing:
        yield from (pricing.currency, pricing.tax, summary.complete and quotable(stage, summary))
    else:
        yield from (None, None, None)
    yield "; ".join(f"{kind}: {count}" for kind, count in stage.errors.items())
    yield " ".join(stage.warnings)
    yield from (_figure(stage, path) for path in _LATER)
    yield from (sum(stage.other_models.values()), summary.terms.tested_replicas)
    yield summary.resolved.get("arrivals") if stage.rate else None
    yield summary.predicted


def _figure(stage: StageFigures, path: str) -> object:
    value: object = stage
    for name in path.split("."):
        value = getattr(value, name) if isinstance(value, msgspec.Struct) else None
    return value


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = " ".join(plain(value).split())
    # A spreadsheet would run such a cell as a formula.
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
