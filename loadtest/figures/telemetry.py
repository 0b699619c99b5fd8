"""A stage's share of the telemetry samples, as figures."""

from collections.abc import Sequence

import numpy as np

from loadtest.config.measures import BUILT_IN
from loadtest.figures.schema import Measured, Memory, Telemetry
from loadtest.figures.statistics import Floats
from loadtest.runs.sample import Sample

_PHASES = ("queue", "decode", "inference", "postprocess")


def series(samples: Sequence[Sample], name: str) -> tuple[Floats, Floats]:
    """The times and values of one reading."""
    points = [(sample.at_s, sample.values[name]) for sample in samples if name in sample.values]
    times_s, values = np.array(points, float).reshape(-1, 2).T
    return times_s, values


def peak_memory(samples: Sequence[Sample]) -> Memory:
    rss, gpu = _peak(samples, "rss_bytes"), _peak(samples, "gpu_memory_bytes")
    return Memory(
        peak_rss_bytes=None if rss is None else int(rss),
        peak_gpu_bytes=None if gpu is None else int(gpu),
        peak_kv_cache_fraction=_peak(samples, "kv_cache_fraction"),
    )


def server_view(samples: Sequence[Sample], work: Measured) -> Telemetry:
    def per(total: str, count: str, scale: float = 1) -> float | None:
        above, below = _increase(samples, total), _increase(samples, count)
        return above / below * scale if above is not None and below else None

    hit_rate = per("prefix_hits", "prefix_queries")
    phases = {phase: per(f"{phase}_seconds", "requests", 1000) for phase in _PHASES}
    watts = _watts(samples)
    tokens_per_s = sum(work.per_s(BUILT_IN[f"{side}_tokens"]) or 0 for side in ("input", "output"))
    images_per_s = work.per_s(BUILT_IN["images"])
    return Telemetry(
        peak_running=_peak(samples, "running"),
        peak_waiting=_peak(samples, "waiting"),
        mean_waiting=_mean(samples, "waiting"),
        preemptions=_increase(samples, "preemptions"),
        prefix_hit_rate=_mean(samples, "prefix_hit_rate") if hit_rate is None else hit_rate,
        mean_ttft_ms=per("ttft_seconds", "ttft_count", 1000),
        mean_batch_size=per("images", "batches"),
        phase_ms={phase: ms for phase, ms in phases.items() if ms is not None},
        gpu_utilisation=_mean(samples, "gpu_utilisation"),
        gpu_power_watts=watts,
        cpu_cores=_rate(samples, "cpu_seconds"),
        joules_per_token=watts / tokens_per_s if watts and tokens_per_s else None,
        joules_per_image=watts / images_per_s if watts and images_per_s else None,
    )


def _watts(samples: Sequence[Sample]) -> float | None:
    """From the energy counter between the moments it moved: DCGM updates it only every 30 s."""
    times_s, joules = series(samples, "gpu_energy_joules")
    moved = np.flatnonzero(np.diff(joules)) + 1
    if len(moved) > 1 and (np.diff(joules) >= 0).all():
        first, last = moved[0], moved[-1]
        if times_s[last] > times_s[first]:
            return float((joules[last] - joules[first]) / (times_s[last] - times_s[first]))
    return _mean(samples, "gpu_power_watts")


def _peak(samples: Sequence[Sample], name: str) -> float | None:
    _, values = series(samples, name)
    return float(values.max()) if len(values) else None


def _mean(samples: Sequence[Sample], name: str) -> float | None:
    _, values = series(samples, name)
    return float(values.mean()) if len(values) else None


def _rate(samples: Sequence[Sample], name: str) -> float | None:
    times_s, rise = series(samples, name)[0], _increase(samples, name)
    return rise / float(np.ptp(times_s)) if rise is not None and np.ptp(times_s) else None


def _increase(samples: Sequence[Sample], name: str) -> float | None:
    """A counter's rise. One that falls has restarted from zero."""
    _, values = series(samples, name)
    steps = np.diff(values)
    return float(np.where(steps < 0, values[1:], steps).sum()) if len(steps) else None
