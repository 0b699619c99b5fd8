"""When one worker's visits start, in seconds from the stage's start. Real and virtual alike."""

import heapq
import itertools
import random
from collections.abc import Iterator

from loadtest.config.settings import Settings
from loadtest.runs.records import Stage
from loadtest.workload.arrivals import arrival_times
from loadtest.workload.replay import Replay, TraceRow

# Connections cannot all be opened in one instant.
_OPENING_S_A_USER = 0.001
# Cameras' clocks differ by up to this much either way, so that a stage sees them both in and out of
# step. With equal clocks, a lucky start would hide every collision.
_CLOCK_ERROR = 0.01
_PHASES = ("1 before", "2 burst", "3 after")


def user_starts(stage: Stage, visit_s: float, worker: int = 0, workers: int = 1) -> Iterator[float]:
    """A closed loop's users, staggered over one visit's time, or they would march in step."""
    assert stage.concurrency
    spread_s = min(max(visit_s, stage.concurrency * _OPENING_S_A_USER), stage.warmup_s)
    spread_s = stage.ramp_s or spread_s
    for user in range(worker, stage.concurrency, workers):
        yield spread_s * user / stage.concurrency


def arrivals(
    stage: Stage,
    settings: Settings,
    seed: int,
    replay: Replay | None = None,
    worker: int = 0,
    workers: int = 1,
) -> Iterator[tuple[float, TraceRow | None]]:
    """An open loop's visits, each with its row if a trace is replayed. Only a trace ends."""
    if replay:
        return ((row.at_s, row) for row in replay.share(worker, workers))
    variation = {"constant": 0, "poisson": 1}.get(settings.arrivals, settings.burstiness)
    times_s = arrival_times(stage, variation, seed)
    return ((at_s, None) for at_s in itertools.islice(times_s, worker, None, workers))


def phase_labels(stage: Stage, at_s: float) -> dict[str, str]:
    """For a spike, the label that says on which side of the burst a visit arrived."""
    if not stage.burst:
        return {}
    since_s = at_s - stage.warmup_s - stage.burst.start_s
    return {"phase": _PHASES[(since_s >= 0) + (since_s >= stage.burst.seconds)]}


def frames(
    stage: Stage, settings: Settings, seed: int, worker: int = 0, workers: int = 1
) -> Iterator[tuple[float, int]]:
    """When each frame is due, and from which camera, without end. Each has a clock of its own."""
    assert stage.concurrency and settings.fps
    count, rate = stage.concurrency, settings.fps / settings.frame_stride
    rng = random.Random(f"{seed} {stage.index} cameras")

    def clock(camera: int, phase: float) -> Iterator[tuple[float, int]]:
        own = rate * (1 + _CLOCK_ERROR * (2 * camera + 1 - count) / count)  # the errors cancel
        return (((lap + phase) / own, camera) for lap in itertools.count())

    clocks = [clock(camera, rng.random()) for camera in range(count)]
    return heapq.merge(*clocks[worker::workers])
