"""Everything that the analysis warns of: a closed list, each entry with its cure.

A caution tells the reader something about figures that stand. What takes a pass away is in
`claim.py`, and what makes a stage's figures worthless is in `validity.py`. The set-up check and the
telemetry bring warnings of their own, in the run's records.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadtest.config.slo import IMPLIED_DROPS, IMPLIED_ERRORS
from loadtest.figures import caches
from loadtest.figures.schema import Drift, Shortfall, StageFigures
from loadtest.figures.sweep import not_saturated
from loadtest.figures.tally import Tally
from loadtest.verdict import claim, traffic
from loadtest.verdict.validity import MORE_CORES, lag_that_shows
from loadtest.workload.patterns import CAMERAS


@dataclass(frozen=True)
class Caution:
    what: str
    cure: str
    headline: bool = False  # it changes what the headline figures mean, so it is shown beside them

    @classmethod
    def of(cls, shortfall: Shortfall, headline: bool = True) -> "Caution":
        """What would take a pass away is also said of a run that has no SLO."""
        return cls(shortfall.reason, shortfall.cure, headline)

    def about(self, **facts: object) -> "Caution":
        return Caution(self.what.format(**facts), self.cure.format(**facts), self.headline)

    @property
    def text(self) -> str:
        return f"{self.what} {self.cure}".strip()


ABANDONED = Caution(
    "Abandoned once it could no longer pass; its latencies are lower bounds.",
    "Give its load to --rate to measure it in full.",
)
FEW_REQUESTS = Caution(
    "Under 20 requests were measured, so any percentiles are rough.", "Lengthen --stage-time."
)
HICCUP = Caution("In one or two requests {lag}.", "Lengthen --stage-time, so that it weighs less.")
SHORT_WINDOW = Caution(
    "The window is too short beside one request for a queue to settle.", "Lengthen --stage-time."
)
ESTIMATED = Caution(
    "The server sent no usage, so token counts, TPOT and cost per token are estimates.",
    "Have it honour stream_options.include_usage.",
)
OTHER_LENGTH = Caution(
    "Requests had {got:,.0f} {side} tokens on average, not the {wanted:,.0f} asked for.",
    "The figures hold for the real length.",
)
DROPPED = Caution(
    "{share:.0%} of the frames were dropped, because the camera's last one was unanswered. Latency "
    "counts only those sent.",
    CAMERAS.lighter or "",
    headline=True,
)
UNANSWERED = Caution(
    "{share:.0%} of the replies spent their whole budget on reasoning, and had no answer.",
    "Raise --output-tokens, or turn thinking down with --extra-body.",
    headline=True,
)
FAILURES = Caution(
    "{share:.0%} of the requests failed, most with {error}. Latency and throughput count only "
    "those that succeeded.",
    "The table of errors has the server's messages.",
    headline=True,
)
WARMUP_FAILURES = Caution(
    "{count:,} requests failed in the warm-up, which is in no figure.",
    "A replica that starts under load may fail them too: look at the server's log.",
    headline=True,
)
OUTAGE = Caution(
    "No request succeeded {how_long}, from {start:.0f} s into the window.",
    "Look at the server's log for that time.",
    headline=True,
)
DRIFT = Caution(
    "{name} drifted up from {start:,.0f} to {end:,.0f} {unit} over the window.",
    "Find what grows, such as a leak or a queue, or soak for longer to see whether it levels off.",
    headline=True,
)
BUSY_GENERATOR = Caution(
    "The generator used over 90% of a core, which is near its limit.", MORE_CORES
)
READ_CLOCK = Caution(
    "The kernel gave no receive timestamps, so arrivals were timed when they were read.",
    "Run the generator on Linux for exact ones.",
)
NO_COST_SPLIT = Caution(
    "The input:output cost ratio could not be measured: changing the lengths made too little "
    "difference, or a stage was unsound.",
    "Try longer prompts or more load.",
)
UNPRICED = Caution(
    "No cost is given, because {names} has no price.",
    "Give each target its --price-per-hour, even if 0.",
    headline=True,
)
DAMAGED = Caution(
    "{name} has {count:,} damaged line(s), which were left out.", "Restore it from a copy."
)

_ROUGH_BELOW = 20
_SETTLING_REQUESTS = 5  # a queue needs about this many requests' time to settle
_LENGTH_TOLERANCE = 0.03
_DRIFTING = {
    "ttft_ms": ("TTFT p50", "ms", 1),
    "e2e_ms": ("End to end p50", "ms", 1),
    "rss_bytes": ("RAM", "MiB", 2**20),
    "gpu_memory_bytes": ("GPU memory", "MiB", 2**20),
}


def of_stage(tally: Tally, stage: StageFigures) -> Iterator[Caution]:
    if stage.role != "flat-out":  # it is short and overloaded by design
        yield from _of_the_window(tally, stage)
        yield from _of_the_server(stage)
    yield from _of_the_answers(tally, stage)
    if (stage.generator.cpu_share or 0) > 0.9:
        yield BUSY_GENERATOR
    if stage.generator.clock == "read":
        yield READ_CLOCK


def _of_the_window(tally: Tally, stage: StageFigures) -> Iterator[Caution]:
    if stage.abandoned:
        yield ABANDONED
    elif not tally.started.any() or 0 < stage.requests.ok < _ROUGH_BELOW:
        yield FEW_REQUESTS
    if stage.valid and (lag := lag_that_shows(tally)):
        yield HICCUP.about(lag=lag)
    # In an overload the requests are long because of the queue, and no window would settle it.
    may_settle = stage.rate and not (stage.abandoned or stage.backlog_growing)
    if may_settle and stage.e2e_ms:
        quickest_s = float(tally["e2e_ms"][tally["ok"] > 0].min()) / 1000
        if stage.seconds < _SETTLING_REQUESTS * min(stage.e2e_ms.p50 / 1000, 2 * quickest_s):
            yield SHORT_WINDOW


def _of_the_server(stage: StageFigures) -> Iterator[Caution]:
    if (share := stage.failure_rate or 0) > IMPLIED_ERRORS.allowed:
        yield FAILURES.about(share=share, error=next(iter(stage.errors)))
    if (frames := stage.frames) and frames.dropped > IMPLIED_DROPS.allowed * frames.due:
        yield DROPPED.about(share=frames.dropped / frames.due)
    if stage.warmup_failed and not stage.requests.failed > stage.warmup_failed:
        yield WARMUP_FAILURES.about(count=stage.warmup_failed)
    if stage.recovery and (start_s := stage.recovery.outage_start_s) is not None:
        seconds = stage.recovery.outage_s
        yield OUTAGE.about(start=start_s, how_long=f"for {seconds:.1f} s" if seconds else "again")
    for name, drift in stage.drift.items():
        if drift.significant and drift.per_hour > 0:
            yield _drifted(name, drift)


def drifting(name: str) -> tuple[str, str, int]:
    """For a key of a stage's `drift`: its words, its unit, and that unit's size."""
    reading, of, target = name.partition(" of ")
    words, unit, size = _DRIFTING[reading]
    return words + of + target, unit, size


def _drifted(name: str, drift: Drift) -> Caution:
    words, unit, size = drifting(name)
    return DRIFT.about(name=words, unit=unit, start=drift.start / size, end=drift.end / size)


def _of_the_answers(tally: Tally, stage: StageFigures) -> Iterator[Caution]:
    if stage.tokens_estimated:
        yield ESTIMATED
    yield from map(Caution.of, traffic.other_model(stage))
    if (seen := stage.under_load) and seen.changed_images:
        changed = claim.SAME_ANSWERS.unmet(changed=seen.changed_images, images=seen.images)
        yield Caution.of(changed, headline=False)
    if unanswered := tally["unanswered"][tally.ok].sum():
        yield UNANSWERED.about(share=max(unanswered / stage.requests.ok, 0.01))
    if traffic.looks_buffered(tally) and not caches.evidence(stage):
        yield Caution.of(claim.UNBUFFERED.unmet(), headline=False)
    for side in ("input", "output"):
        got, wanted = traffic.mean_lengths(tally, side)
        if abs(got - wanted) > max(_LENGTH_TOLERANCE * wanted, 0.5):
            yield OTHER_LENGTH.about(got=got, side=side, wanted=wanted)


def of_saturation(stages: Sequence[StageFigures]) -> Iterator[Caution]:
    """For steady stages with no SLO, whose best figure could be taken for the server's limit."""
    if sentence := not_saturated(stages):
        yield Caution(sentence, "")
