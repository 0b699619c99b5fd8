"""Generated servers whose truth is known, run under every pattern in virtual time.

Each is a queue for slots with a time to first token of 100 ms. A faulty one misses the SLO, or
another need of the claim, by a tenth. A healthy one runs at 80% of its true capacity. One that is
"queueing" has a true TTFT a tenth over the limit, and an "overloaded" one a tenth too much load.
"""

import functools
import heapq
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loadtest.tools.prediction.traffic import Turn
from tests.prediction.models import Slots
from tests.virtual import run_virtual

PATTERNS = ("steady", "closed", "soak", "spike", "replay", "conversation", "mix", "search")
FAULTS = ("shedding", "stalling", "drifting", "truncating", "slow tokens", "queueing", "overloaded")
TTFT_S, LIMIT_S, TOKENS, TURNS, WINDOW_S = 0.1, 0.5, 10, 3, 120
STALL_EVERY_S = 20


class Faulty(Slots):
    def __init__(self, shape, fault, seed, closed):
        super().__init__(shape.slots, shape.hold_s, TTFT_S, seed=seed)
        self.fault, self.variation = fault, shape.variation
        # Users who wait their turn run into a stall one by one, over the time of an answer.
        self.unseen_s = shape.hold_s if closed else 0
        self.phase_s = self.rng.uniform(0, STALL_EVERY_S)

    def serve(self, call):
        if self.fault == "shedding" and self.rng.random() < 0.011:
            call.fail(call.sent_s + 0.001)
        else:
            super().serve(call)

    def timing(self, call):
        first_s, tokens, now = TTFT_S, call.output_tokens, call.clock.now
        rest_s = (self.hold_s - TTFT_S) * self.rng.uniform(1 - self.variation, 1 + self.variation)
        if self.fault == "stalling":
            # A twentieth of the time, a request waits for at least 1.1 times the limit.
            stall_s = 0.05 * STALL_EVERY_S + 1.1 * LIMIT_S - TTFT_S + self.unseen_s
            first_s += max(stall_s - (now + self.phase_s) % STALL_EVERY_S, 0)
        elif self.fault == "drifting":
            first_s += (1.1 * LIMIT_S - TTFT_S) * now / 600  # it gets there in ten minutes
        elif self.fault == "truncating":
            tokens = round(0.8 * tokens)
        elif self.fault == "slow tokens":
            rest_s *= 1.1 * 2 / (1 + 0.9 * self.variation)  # the limit is twice the usual gap
        return first_s, first_s + rest_s * tokens / TOKENS, tokens


@dataclass(frozen=True)
class Shape:
    slots: int
    hold_s: float
    variation: float  # the time after the first token is uniform, within this share of its mean

    @property
    def flat_out(self):
        return self.slots / self.hold_s

    @property
    def slo(self):
        gap_ms = (self.hold_s - TTFT_S) / (TOKENS - 1) * 1000
        return f"ttft_p95<{LIMIT_S}s,tpot_p95<{2 * gap_ms:.2f}ms,errors<1%"

    @functools.cache  # noqa: B019
    def rate_at(self, ttft_p95_s, count=30_000):
        """The rate of Poisson arrivals that gives this TTFT, from a long plain simulation."""
        rng = np.random.default_rng(0)
        arrivals = rng.exponential(size=count).cumsum()
        shares = rng.uniform(1 - self.variation, 1 + self.variation, count)
        holds = (TTFT_S + (self.hold_s - TTFT_S) * shares).tolist()
        low, high = 0.5 * self.flat_out, self.flat_out
        for _ in range(7):
            rate, free_at, waits = (low + high) / 2, [0.0] * self.slots, []
            for at_s, hold_s in zip((arrivals / rate).tolist(), holds, strict=True):
                start_s = max(at_s, free_at[0])
                heapq.heapreplace(free_at, start_s + hold_s)
                waits.append(start_s - at_s)
            meets = TTFT_S + np.quantile(waits, 0.95) < ttft_p95_s
            low, high = (rate, high) if meets else (low, rate)
        return (low + high) / 2


SHAPES = (Shape(4, 0.3, 0.5), Shape(8, 0.5, 0.2), Shape(12, 0.8, 0.5))


def sign_off(pattern, fault, seed, folder: Path):
    """The run's summary, and the server's shape."""
    rng = random.Random(f"{pattern} {fault} {seed}")
    shape = SHAPES[seed % len(SHAPES)]
    capacity = shape.rate_at(LIMIT_S)
    share = {None: 0.8, "overloaded": 1.1}.get(fault, 0.4 if fault == "slow tokens" else 0.6)
    rate = round(shape.rate_at(1.1 * LIMIT_S) if fault == "queueing" else share * capacity, 2)
    too_busy = fault in ("queueing", "overloaded")
    flags = {"slo": shape.slo, "output-tokens": TOKENS, "stage-time": WINDOW_S, "rate": rate}
    options = {}
    if pattern == "closed":
        # A user beyond the slots waits, and with this many the wait is over the limit.
        crowd = shape.slots * (1 + 1.1 * LIMIT_S / shape.hold_s)
        del flags["rate"]
        flags["concurrency"] = round(crowd if too_busy else share * shape.slots)
    elif pattern == "soak":
        flags["stage-time"], options["pattern"] = 1.5 * WINDOW_S, "soak"
    elif pattern == "spike":
        burst = 1.5 * rate if too_busy else rate
        flags |= {"rate": rate / 2, "spike-rate": burst}
        options["pattern"] = "spike"
    elif pattern == "replay":
        times_s = sorted(rng.uniform(0, WINDOW_S) for _ in range(round(rate * WINDOW_S)))
        rows = "".join(f"{at_s:.4f},100,{TOKENS}\n" for at_s in times_s)
        (trace := folder / "trace.csv").write_text("time_s,input_tokens,output_tokens\n" + rows)
        flags = {"slo": shape.slo, "trace": trace}
    elif pattern == "conversation":
        flags |= {"rate": rate / TURNS, "turns": TURNS, "think-time": "2s"}
    elif pattern == "mix":
        options["traffic"] = _two_classes
    elif pattern == "search":
        flags = {"slo": shape.slo, "output-tokens": TOKENS, "find-capacity": True}
        flags |= {"time-budget": "8m"} | ({} if too_busy else {"max-rate": rate})
    server = Faulty(shape, fault, seed, closed=pattern == "closed")
    return run_virtual(server, flags, seed=seed, **options).summary, shape


def _two_classes(stage, rng, row):
    inputs, name = rng.choice([(50, "Question"), (50, "Question"), (1000, "Summary")])
    return [Turn(inputs, TOKENS, labels={"user": name})]


def wrongly_passes(pattern, fault, summary, shape):
    """A search of a sound server should pass, and is wrong only if it signs too high."""
    verdict = summary.verdict
    if pattern == "search" and fault in ("queueing", "overloaded"):
        too_high = shape.rate_at(1.1 * LIMIT_S)
        return verdict.result == "pass" and verdict.capacity_rps >= too_high
    return verdict.result == "pass"
