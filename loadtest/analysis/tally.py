"""A stage's request records, boiled down to columns so that millions of them fit in memory."""

import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from loadtest.analysis.statistics import Floats, GapHistogram
from loadtest.config.slo import Limit
from loadtest.runs.records import Request

Mask = NDArray[np.bool_]

_COPIED = (
    "start_s",
    "e2e_ms",
    "ttft_ms",
    "answer_ms",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "asked_input_tokens",
    "asked_output_tokens",
    "estimated",
    "repeat",
    "images",
    "step",
    "connect_ms",
    "send_lag_ms",
    "scheduled",
    "read_lag_ms",
    "blurred_gaps",
)
_copy = attrgetter(*_COPIED)
_BATCH = 256  # few enough for their gaps to stay in the processor's cache
_CHUNK_IN_A_BURST_US = 200


class Tally:
    """Columns over all of a stage's requests, NaN where a value is absent.

    Beside the request's own fields: `ok`, `failed`, `tpot_ms`, `gaps`, `instant_gaps`, `delivered`
    (the share of the request's work that arrived inside the window), and for each ITL limit its
    count of slow gaps, under the limit's text. Everything else covers the window's requests only.
    """

    def __init__(
        self, requests: Iterable[Request], start_s: float, seconds: float, slo: Sequence[Limit]
    ) -> None:
        self.start_s, self.seconds, self.end_s = start_s, seconds, start_s + seconds
        self.gaps = GapHistogram()
        self.errors: Counter[str] = Counter()
        self.messages: dict[str, str] = {}
        self.labelled: dict[tuple[str, str], list[int]] = defaultdict(list)
        # By (dimension, value, correct); the dimension "" holds the overall count.
        self.grades: Counter[tuple[str, str, bool]] = Counter()
        self.count = 0
        self._gap_limits = [limit for limit in slo if limit.metric == "itl"]
        requests = iter(requests)
        growing: dict[str, bytearray] = defaultdict(bytearray)
        for before in itertools.count(step=_BATCH):
            for name, column in self._columns(itertools.islice(requests, _BATCH)).items():
                growing[name] += column.tobytes()
            if self.count < before + _BATCH:
                break
        self._table = {name: np.frombuffer(data) for name, data in growing.items()}
        self.started = self._inside(self["start_s"])
        self.ok: Mask = self.started & (self["ok"] > 0)
        self.failed: Mask = self.started & (self["failed"] > 0)
        self.cancelled: Mask = self.started & ~self.ok & ~self.failed

    def __getitem__(self, name: str) -> Floats:
        return self._table[name]

    def first_response_ms(self) -> Floats:
        """TTFT, or the whole time of replies that do not stream."""
        return np.where(np.isnan(self["ttft_ms"]), self["e2e_ms"], self["ttft_ms"])

    def _inside(self, times_s: Floats) -> Mask:
        return (times_s >= self.start_s) & (times_s < self.end_s)

    def _take(self, requests: Iterable[Request]) -> tuple[dict[str, Floats], Floats]:
        """The requests' own columns and all their gaps. Records are let go at once, for speed."""
        rows, gaps_us = [], array("Q")
        for request in requests:
            ok, failed = request.outcome == "ok", request.outcome == "failed"
            rows.append((*_copy(request), ok, failed, len(request.gaps_us)))
            gaps_us.fromlist(request.gaps_us)
            if self.start_s <= request.start_s < self.end_s:
                self._note(request, self.count)
            self.count += 1
        names = (*_COPIED, "ok", "failed", "gaps")
        columns = np.array(rows, float).reshape(-1, len(names)).T
        table = dict(zip(names, columns, strict=True))
        return table, np.frombuffer(gaps_us, np.int64).astype(float)

    def _columns(self, batch: Iterable[Request]) -> dict[str, Floats]:
        table, gaps_us = self._take(batch)
        started, lengths = self._inside(table["start_s"]), table["gaps"].astype(np.intp)
        firsts = lengths.cumsum() - lengths

        def per_request(values: Floats | Mask) -> Floats:
            sums = np.zeros(len(lengths))
            sums[lengths > 0] = np.add.reduceat(values, firsts[lengths > 0], dtype=float)
            return sums

        self.gaps.add(gaps_us[np.repeat(started & (table["ok"] > 0), lengths)])
        table["instant_gaps"] = per_request(gaps_us < _CHUNK_IN_A_BURST_US)
        for limit in self._gap_limits:
            table[limit.text] = per_request(gaps_us > (limit.threshold_ms or math.inf) * 1000)
        streaming_ms = per_request(gaps_us) / 1000
        timed = (lengths > 0) & (table["output_tokens"] > 1)
        table["tpot_ms"] = np.full(len(lengths), np.nan)
        table["tpot_ms"][timed] = streaming_ms[timed] / (table["output_tokens"][timed] - 1)

        first_ms = np.where(np.isnan(table["ttft_ms"]), table["e2e_ms"], table["ttft_ms"])
        first_s = table["start_s"] + first_ms / 1000
        last_s = first_s + streaming_ms / 1000
        delivered = (self._inside(first_s) & self._inside(last_s)).astype(float)
        for row in np.flatnonzero(
            (first_s < self.end_s) & (last_s >= self.start_s) & (delivered == 0)
        ):
            own_us = gaps_us[firsts[row] : firsts[row] + lengths[row]]
            chunks_s = first_s[row] + np.append(0, own_us.cumsum()) / 1e6
            delivered[row] = self._inside(chunks_s).mean()
        table["delivered"] = delivered * table["ok"]
        return table

    def _note(self, request: Request, row: int) -> None:
        if request.outcome == "failed":
            self.errors[kind := request.error or "unknown"] += 1
            self.messages.setdefault(kind, request.message or "")
        for label in request.labels.items():
            self.labelled[label].append(row)
        for grade in request.grades:
            if grade.correct is not None:
                for dimension, value in [("", ""), *grade.groups.items()]:
                    self.grades[dimension, value, grade.correct] += 1
