"""A run's requests as flat rows, for a data frame or a spreadsheet.

The rows with `in_window` give a stage's own percentiles. So, as in the report, only a request that
succeeded has latencies and token counts. `elapsed_ms` is the time of any request.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadtest.figures.schema import Summary
from loadtest.runs.folder import Reader
from loadtest.runs.records import StageBegan

_OF_A_SUCCESS = (
    *("ttft_ms", "tpot_ms", "e2e_ms", "answer_ms"),
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"),
)
_OF_ANY = ("images", "valid", "error", "message", "worker", "visit", "step", "send_lag_ms")


def flat_requests(folder: Path, summary: Summary) -> Iterator[dict[str, Any]]:
    """Every request of the load, in the order they ended. `stage` is the summary's `index`."""
    reader = Reader(folder)
    planned = {e.stage.index: e.stage for e in reader.events() if isinstance(e, StageBegan)}
    windows_s = {stage.index: stage.seconds for stage in summary.stages}
    run = reader.run()
    origin = {"predicted": run.predicted, "simulated": run.server.simulated}
    marks = {name: True for name, holds in origin.items() if holds}
    for request in reader.requests():
        if stage := planned.get(request.stage):
            end_s = stage.warmup_s + windows_s.get(stage.index, 0)
            ok = request.outcome == "ok"
            yield {
                "stage": stage.index,
                "in_window": stage.warmup_s <= request.start_s < end_s,
                "outcome": request.outcome,
                "rate": stage.rate,
                "concurrency": stage.concurrency,
                "start_s": request.start_s,
                "elapsed_ms": request.e2e_ms,
                **{name: getattr(request, name) if ok else None for name in _OF_A_SUCCESS},
                **{name: getattr(request, name) for name in _OF_ANY},
                **{f"measure_{name}": value for name, value in request.measures.items() if ok},
                "task": request.task or run.kind.partition("+")[0],
                "model": request.other_model or request.model or run.server.model,
                **({"host": request.host} if request.host else {}),
                **marks,
                **{f"label_{name}": value for name, value in request.labels.items()},
            }
