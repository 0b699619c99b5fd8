"""What it is to miss a limit. The verdict, a search's early end and the live metrics all ask here.

A request that failed misses every limit that it falls under. One that was cancelled has missed if
it had already waited too long. Limits on visits, frames and accuracy are not about one request, so
no request is a sample of them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from loadtest.config.measures import OF_STREAMS
from loadtest.config.slo import Limit
from loadtest.runs.records import Request


def falls_under(request: Request, limit: Limit, usual: Mapping[str, str]) -> bool:
    """In a mixed run, an embedding has no first token, and must not dilute a limit on that."""
    measure = limit.measure
    if measure.of != "request" or measure.name == "accuracy":
        return False
    if measure.tasks and (request.task or usual.get("task")) not in (None, *measure.tasks):
        return False
    comes_whole = request.ttft_ms is None and request.output_tokens is None
    if comes_whole and measure.name in OF_STREAMS and request.outcome == "ok":
        return False
    return not limit.group or limit.covers(groups_of(request, usual))


def groups_of(request: Request, usual: Mapping[str, str]) -> Mapping[str, str]:
    """Its labels and target, and its task and model, which it names only if not the `usual`."""
    labels = request.labels | {"host": request.host} if request.host else request.labels
    if not (request.task or request.model or usual):
        return labels
    named = {"task": request.task, "model": request.model}
    return {**usual, **{name: value for name, value in named.items() if value}, **labels}


def missed(request: Request, limit: Limit, usual: Mapping[str, str]) -> int | None:
    """Whether it did, or for ITL its slow gaps. None if the request is no sample of the limit."""
    if not falls_under(request, limit, usual):
        return None
    if limit.metric == "itl":
        return slow_gaps(request, limit)
    if limit.metric == "valid":
        return None if request.valid is None else not request.valid
    if request.outcome == "failed" or limit.threshold is None:
        return request.outcome == "failed"
    value = request.value_of(limit.measure)
    if value is None and limit.metric == "ttft":
        value = request.e2e_ms  # it showed nothing before its end, so its user waited that long
    return None if value is None else limit.crossed_by(value)


def slow_gaps(request: Request, limit: Limit) -> int:
    threshold_us = (limit.threshold_ms or 0) * 1000
    if max(request.gaps_us, default=0) <= threshold_us:
        return 0
    return sum(gap_us > threshold_us for gap_us in request.gaps_us)


def gaps_in_a_failure(gaps: float, replies: float) -> int:
    """A failure stands for as many gaps as a reply has; as one gap it would vanish among them."""
    return max(round(gaps / max(replies, 1)), 1)


@dataclass
class MissCount:
    """A running count for one limit. It never falls."""

    limit: Limit
    usual: Mapping[str, str] = field(default_factory=dict)  # see `Run.usual_groups`
    samples: int = 0
    misses: int = 0
    _gaps: int = 0
    _replies: int = 0

    def add(self, requests: Iterable[Request]) -> None:
        if self.limit.metric == "itl":
            self._add_gaps([r for r in requests if falls_under(r, self.limit, self.usual)])
            return
        for request in requests:
            if (miss := missed(request, self.limit, self.usual)) is not None:
                self.samples += 1
                self.misses += miss

    def _add_gaps(self, requests: Sequence[Request]) -> None:
        replies = [request for request in requests if request.outcome == "ok" and request.gaps_us]
        self._gaps += sum(len(reply.gaps_us) for reply in replies)
        self._replies += len(replies)
        failures = sum(request.outcome == "failed" for request in requests)
        lost = failures * gaps_in_a_failure(self._gaps, self._replies)
        self.samples += lost + round(sum(len(r.gaps_us) * r.gaps_weight for r in replies))
        self.misses += lost + round(sum(slow_gaps(r, self.limit) * r.gaps_weight for r in replies))
