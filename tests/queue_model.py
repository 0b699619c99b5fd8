"""A queue with known behaviour, put through the real plan, analysis and verdict with no network."""

import heapq
import itertools
from dataclasses import dataclass

import numpy as np

from loadtest.analysis.stage import measure_stage
from loadtest.analysis.verdict import sign_off
from loadtest.config.settings import parse_settings
from loadtest.planning.early_end import Misses
from loadtest.planning.plan import Plan
from loadtest.runs.records import Health, Request, StageBegan, StageEnded
from loadtest.workload.arrivals import arrival_times


@dataclass(frozen=True)
class Queue:
    """Requests wait for one of `slots`, then hold it for `hold_s`, as on the reference server."""

    slots: int
    hold_s: float
    ttft_s: float = 0.1
    variation: float = 0  # of the holding time: 1 is exponential

    @property
    def flat_out(self):
        return self.slots / self.hold_s

    def serve(self, arrivals_s, rng):
        """Each request's wait and holding time."""
        holds = np.full(len(arrivals_s), self.hold_s, float)
        if self.variation:
            shape = self.variation**-2
            holds *= rng.gamma(shape, 1 / shape, len(holds))
        free_at, waits = [0.0] * self.slots, []
        for at_s, hold_s in zip(arrivals_s, holds.tolist(), strict=True):
            start_s = max(at_s, free_at[0])
            heapq.heapreplace(free_at, start_s + hold_s)
            waits.append(start_s - at_s)
        return np.array(waits), holds

    def true_ttft_s(self, rate, quantile=0.95, count=200_000):
        rng = np.random.default_rng(0)
        waits, _ = self.serve(rng.exponential(1 / rate, count).cumsum().tolist(), rng)
        return self.ttft_s + float(np.quantile(waits[count // 20 :], quantile))

    def true_capacity(self, limit_s, quantile=0.95):
        low, high = 0.0, self.flat_out
        for _ in range(9):
            middle = (low + high) / 2
            meets = self.true_ttft_s(middle, quantile) < limit_s
            low, high = (middle, high) if meets else (low, middle)
        return (low + high) / 2


def run_stage(queue, stage, settings, seed):
    """The stage's figures, and the seconds it would have taken."""
    end_s = stage.warmup_s + stage.seconds
    arrivals = list(itertools.takewhile(lambda t: t < end_s, arrival_times(stage, 1, seed)))
    waits, holds = queue.serve(arrivals, np.random.default_rng([seed, stage.index, 1]))
    requests = [
        Request(
            stage.index,
            at_s,
            "ok",
            (wait + hold) * 1000,
            ttft_ms=(wait + queue.ttft_s) * 1000,
            input_tokens=100,
            output_tokens=1,
        )
        for at_s, wait, hold in zip(arrivals, waits.tolist(), holds.tolist(), strict=True)
    ]
    ended = StageEnded(stage.index, end_s, stage.seconds, [])
    misses = Misses(stage, settings.slo if stage.role != "load" else (), settings.confidence)
    for count in range(0, len(requests), 20):
        misses.add(requests[count : count + 20])
        if misses.hopeless():
            requests = requests[: count + 20]
            ended.at_s, ended.abandoned = requests[-1].start_s, True
            ended.seconds = ended.at_s - stage.warmup_s
            break
    ended.health = [Health(requests=len(requests))]
    began = StageBegan(stage, 0, 1)
    figures = measure_stage(began, ended, ended.seconds, requests, [], settings, "steady")
    return figures, max(r.start_s + r.e2e_ms / 1000 for r in requests) + queue.hold_s


def run(queue, seed, **flags):
    """A whole run: its verdict, its stages and its length in seconds."""
    flags = {name.replace("_", "-"): str(value) for name, value in flags.items()}
    settings = parse_settings({"host": "model", **flags})
    plan = Plan(
        settings=settings,
        pattern="steady",
        synthetic=False,
        generates=False,
        request_s=queue.hold_s,
        visit_s=queue.hold_s,
    )
    stages, elapsed_s = [], 0.0
    while stage := plan.next_stage(stages, elapsed_s):
        figures, seconds = run_stage(queue, stage, settings, seed)
        stages.append(figures)
        elapsed_s += seconds
        assert len(stages) < 60, "the search does not end"
    return sign_off(stages, settings, None, None), stages, elapsed_s
