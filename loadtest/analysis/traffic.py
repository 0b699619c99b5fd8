"""Whether the traffic that a stage measured is the traffic that was asked for."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from loadtest.analysis import claim
from loadtest.analysis.figures import Repeats, Shortfall, StageFigures
from loadtest.analysis.statistics import quantile_of
from loadtest.analysis.tally import Tally
from loadtest.config.lengths import parse_length
from loadtest.config.settings import Settings
from loadtest.runs.records import Run

# A chat template or a gateway's system prompt adds up to this many tokens to the shortest prompt.
_TEMPLATE_TOKENS = 64
# Under this share of the requests, cached answers cannot move a figure by more than its noise.
_CACHED_SHARE = 0.05
# A repeat this much quicker than the quick among the first askings did not do the same work.
_CACHE_SPEED_UP, _CACHE_SAVING_MS = 2, 10
# No model writes a whole answer of this many tokens in one packet, at this pace.
_LONG_ANSWER, _INSTANT_MS_A_TOKEN, _INSTANT_MS = 8, 1, 10
# From this many prompt tokens, skipping the prompt is a large part of a request's work.
_LONG_PROMPT, _WHOLLY_CACHED = 256, 0.9
_NAMED_GROUPS = 5


def shortfalls(
    tally: Tally, stage: StageFigures, run: Run, settings: Settings
) -> Iterator[Shortfall]:
    if stage.other_models:
        names = ", ".join(stage.other_models)
        yield claim.OWN_MODEL.unmet(count=sum(stage.other_models.values()), names=names)
    if (rows := run.rows) and rows.left_out + rows.changed > claim.MOST_ROWS_ALTERED * rows.read:
        yield claim.ROWS.unmet(read=rows.read, left_out=rows.left_out, changed=rows.changed)
    if run.server.caches_replies:
        yield claim.NO_REPLY_CACHE.unmet()
    elif evidence := cache_evidence(stage, [stage]):
        yield claim.NO_CACHE.unmet(evidence=evidence)
    yield from _lengths(tally, stage, settings)
    if unseen := list(_unseen_groups(tally, run)):
        more = " and others" * (len(unseen) > _NAMED_GROUPS)
        yield claim.EVERY_GROUP.unmet(groups=", ".join(unseen[:_NAMED_GROUPS]) + more)


def mean_lengths(tally: Tally, side: str) -> tuple[float, float]:
    """The tokens a request had and was asked to have. One that asked for none got its wish."""
    real, asked = tally[f"{side}_tokens"], tally[f"asked_{side}_tokens"]
    if not (known := tally.ok & np.isfinite(real)).any():
        return 0.0, 0.0
    return float(real[known].mean()), float(np.where(np.isnan(asked), real, asked)[known].mean())


def _lengths(tally: Tally, stage: StageFigures, settings: Settings) -> Iterator[Shortfall]:
    sides = (
        ("input", claim.PROMPT_LENGTH, stage.input_length, _TEMPLATE_TOKENS),
        ("output", claim.ANSWER_LENGTH, stage.output_length, 1),
    )
    for side, need, planned, may_add in sides:
        got, wanted = mean_lengths(tally, side)
        tolerance = claim.LENGTH_TOLERANCE * wanted
        if wanted - got > max(tolerance, 1) or got - wanted > max(tolerance, may_add):
            yield need.unmet(got=got, wanted=wanted)
        elif planned and f"{side}-tokens" in settings.flags and _never_sent(tally, side, planned):
            yield claim.LENGTH_SENT.unmet(got=got, side=side)


def _never_sent(tally: Tally, side: str, planned: str) -> bool:
    """Did the scenario pass over the flag, and send shorter requests of its own?"""
    real = tally[f"{side}_tokens"][tally.ok]
    if not len(real := real[np.isfinite(real)]):
        return False
    asked = tally[f"asked_{side}_tokens"][tally.ok]
    if side == "output" and np.isnan(asked).any():
        return False  # the flag only caps natural answers
    try:
        length = parse_length(planned)
    except ValueError:
        return False
    shortest_likely = max(length.mean - 2 * length.spread, 0)
    longest = max(real.max(), np.nan_to_num(asked).max())
    return bool(longest < (1 - claim.LENGTH_TOLERANCE) * shortest_likely)


def _unseen_groups(tally: Tally, run: Run) -> Iterator[str]:
    """The scenario's classes, the dataset's labels, and what was sent only outside the window."""
    expected = [("user", name) for name in run.user_classes]
    shares = run.rows.labels if run.rows else {}
    expected += [("label", name) for name, share in shares.items() if share >= claim.RARE_SHARE]
    # A label that few requests share, such as a customer's number, names no kind of traffic.
    common = max(claim.RARE_SHARE * tally.count, _NAMED_GROUPS)
    expected += [label for label, count in tally.labelled_outside.items() if count >= common]
    for name, value in dict.fromkeys(expected):
        if (name, value) not in tally.labelled and name != "phase":
            yield f"{name}={value}"


def repeats(tally: Tally) -> Repeats | None:
    """What would show a cache. None for random prompts, which no cache can have seen."""
    succeeded, again = tally["ok"] > 0, tally["repeat"] > 0
    own = succeeded & np.isnan(tally["asked_input_tokens"])
    if not (own & tally.ok).any():
        return None
    times_ms = tally.first_response_ms(), tally["e2e_ms"]
    outputs, inputs = tally["output_tokens"], tally["input_tokens"]
    instant = own & (outputs >= _LONG_ANSWER) & (tally["instant_gaps"] >= tally["gaps"] - 1)
    instant &= tally["e2e_ms"] < _INSTANT_MS + _INSTANT_MS_A_TOKEN * outputs
    skipped = again & (inputs >= _LONG_PROMPT) & (tally["cached_tokens"] >= _WHOLLY_CACHED * inputs)
    return Repeats(
        share=float(again[tally.ok].mean()),
        instant_share=float(instant[tally.ok].mean()),
        cached_share=float(skipped[tally.ok].mean()),
        repeated_ms=[quantile_of(column[tally.ok & again], 0.5) for column in times_ms],
        fresh_ms=[quantile_of(column[own & ~again], 0.1) for column in times_ms],
    )


def cache_evidence(stage: StageFigures, stages: Sequence[StageFigures]) -> str | None:
    """A row's first asking may lie in any of `stages`."""
    if not (seen := stage.repeats):
        return None
    if seen.instant_share > _CACHED_SHARE:
        return f"{seen.instant_share:.0%} arrived whole, faster than a model can write"
    if seen.cached_share > _CACHED_SHARE:
        return f"{seen.cached_share:.0%} were long prompts sent before, which the server skipped"
    for which, repeated_ms in enumerate(seen.repeated_ms if seen.share > _CACHED_SHARE else ()):
        firsts_ms = [ms for s in stages if s.repeats and (ms := s.repeats.fresh_ms[which])]
        if repeated_ms is None or not firsts_ms:
            continue
        if min(firsts_ms) > max(_CACHE_SPEED_UP * repeated_ms, repeated_ms + _CACHE_SAVING_MS):
            return f"repeats took {repeated_ms:,.0f} ms, and first askings {min(firsts_ms):,.0f}"
    return None


def shorter_answers(stage: StageFigures, lighter: StageFigures) -> Shortfall | None:
    """Natural answers have no length to be held to, but they should not shrink under load."""
    here, there = stage.output_tokens, lighter.output_tokens
    if not (stage.repeats and here and there):
        return None
    deviation = max(here.deviation or 0, there.deviation or 0)
    noise = 4 * deviation * math.sqrt(1 / here.count + 1 / there.count)
    if there.count > 1 and there.mean - here.mean > max(claim.LENGTH_TOLERANCE * there.mean, noise):
        return claim.ANSWERS_KEEP_THEIR_LENGTH.unmet(got=here.mean, lighter=there.mean)
    return None


def looks_buffered(tally: Tally) -> bool:
    """Only streams whose gaps were all read can show it."""
    long = tally.ok & (tally["output_tokens"] >= _LONG_ANSWER) & np.isfinite(tally["ttft_ms"])
    long &= np.isnan(tally["streamed_ms"]) | (tally["gaps"] > 0)
    lumped = tally["instant_gaps"] - tally["blurred_gaps"] >= 0.7 * tally["gaps"]
    return bool(long.any() and lumped[long].mean() > 0.5)
