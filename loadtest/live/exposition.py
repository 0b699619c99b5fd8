"""A run's metrics as a Prometheus page, rendered in stretches that fit between two tokens."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample as Row

from loadtest.live.histogram import BOUNDS_S
from loadtest.live.run_state import LiveRun
from loadtest.live.series import HISTOGRAMS, PREFIX, VALUES

_STRETCH_S = 0.0005  # of rendering, before the streams get the loop back
_BOUNDS = [*map(repr, BOUNDS_S), "+Inf"]


class Page(Collector):
    """Every number is read before the first pause, so the page shows one moment."""

    def __init__(self, run: LiveRun) -> None:
        self._rows: dict[str, list[Iterable[Row]]] = defaultdict(list)
        for (name, labels), value in run.values():
            self._rows[name].append([Row(PREFIX + name, run.labels | dict(labels), value)])
        for (name, labels), histogram in run.totals.histograms.items():
            counts, labelled = histogram.cumulative(), run.labels | dict(labels)
            self._rows[name].append(_buckets(PREFIX + name, labelled, counts, histogram.sum_s))
        self._resumed = 0.0

    def collect(self) -> Iterator[Metric]:
        for name, rows in self._rows.items():
            if name in HISTOGRAMS:
                metric = Metric(PREFIX + name, HISTOGRAMS[name], "histogram")
            else:
                kind = "counter" if name.endswith("_total") else "gauge"
                metric = Metric(PREFIX + name.removesuffix("_total"), VALUES[name], kind)
            # The library renders each row as it takes it, so a pause here is one in its work.
            metric.samples = map(self._paced, itertools.chain(*rows))  # type: ignore[assignment]
            yield metric

    def _paced(self, row: Row) -> Row:
        if time.perf_counter() - self._resumed > _STRETCH_S:
            time.sleep(0.001)  # Not 0, which would not let gevent poll the sockets.
            self._resumed = time.perf_counter()
        return row


def _buckets(name: str, labels: dict[str, str], counts: list[int], sum_s: float) -> Iterator[Row]:
    for bound, count in zip(_BOUNDS, counts, strict=True):
        yield Row(f"{name}_bucket", labels | {"le": bound}, count)
    yield Row(f"{name}_count", labels, counts[-1])
    yield Row(f"{name}_sum", labels, sum_s)
