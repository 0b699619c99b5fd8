"""Feeding Locust's own statistics, for its web page, its CSV files and users' listeners."""

from collections.abc import Sequence
from typing import Any

from locust.env import Environment

from loadtest.runs.records import Request


def tell_locust(environment: Environment, leading: str, records: Sequence[Request]) -> None:
    """One event a request. TTFT and TPOT get rows of their own, which no total counts."""
    events: Any = environment.events
    stats: Any = environment.stats
    for record in records:
        if record.outcome == "cancelled":
            continue
        name = record.task or leading
        events.request.fire(
            request_type="POST",
            name=name,
            response_time=record.e2e_ms,
            response_length=0,
            exception=RuntimeError(record.error) if record.error else None,
            context={},
        )
        if record.outcome == "ok" and record.ttft_ms is not None:
            stats.get(name, "TTFT").log(record.ttft_ms, 0)
            if (tpot_ms := record.tpot_ms) is not None:
                stats.get(name, "TPOT").log(round(tpot_ms, 2), 0)
