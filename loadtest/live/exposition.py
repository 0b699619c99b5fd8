"""A run's metrics as a Prometheus page, in pieces small enough to render between two tokens."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample as Row

from loadtest.live.histogram import BOUNDS_S
from loadtest.live.run_state import LiveRun
from loadtest.live.series import HISTOGRAMS, PREFIX, VALUES

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ROWS_A_PIECE = 24
_BOUNDS = [*map(repr, BOUNDS_S), "+Inf"]


@dataclass(frozen=True)
class _Piece(Collector):
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


def pieces(run: LiveRun) -> Iterator[bytes]:
    """Every number is read before the first piece, so the page shows one moment."""
    families = defaultdict(list)
    for key, value in run.values():
        families[key.name].append((key.labels, value))
    histograms = defaultdict(list)
    for key, histogram in run.totals.histograms():
        labels = run.labels | dict(key.labels)
        rows = _histogram_rows(PREFIX + key.name, labels, histogram.cumulative(), histogram.sum_s)
        histograms[key.name].append(rows)

    for name, members in families.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        rows = (Row(PREFIX + name, run.labels | dict(more), value) for more, value in members)
        yield from _family(name.removesuffix("_total"), VALUES[name], kind, rows)
    for name, buckets in histograms.items():
        yield from _family(name, HISTOGRAMS[name], "histogram", itertools.chain(*buckets))


def _histogram_rows(
    name: str, labels: dict[str, str], counts: list[int], sum_s: float
) -> Iterator[Row]:
    for bound, count in zip(_BOUNDS, counts, strict=True):
        yield Row(f"{name}_bucket", labels | {"le": bound}, count)
    yield Row(f"{name}_count", labels, counts[-1])
    yield Row(f"{name}_sum", labels, sum_s)


def _family(name: str, help_text: str, kind: str, rows: Iterable[Row]) -> Iterator[bytes]:
    metric, rows = Metric(PREFIX + name, help_text, kind), iter(rows)
    heading_lines = 0  # HELP and TYPE may stand only once
    while some := list(itertools.islice(rows, _ROWS_A_PIECE)):
        metric.samples = some
        yield generate_latest(_Piece(metric)).split(b"\n", heading_lines)[-1]
        heading_lines = 2
