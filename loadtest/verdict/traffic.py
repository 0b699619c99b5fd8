"""Whether the traffic that a stage measured is the traffic that was asked for."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from loadtest.config.lengths import LENGTH_TOLERANCE, TEMPLATE_TOKENS, falls_short, parse_length
from loadtest.config.settings import Settings
from loadtest.figures import binomial, caches
from loadtest.figures.schema import LimitResult, Shortfall, StageFigures
from loadtest.figures.tally import Tally
from loadtest.runs.records import RowCounts, Run
from loadtest.verdict import claim

_NAMED_GROUPS = 5


def shortfalls(
    tally: Tally, stage: StageFigures, run: Run, settings: Settings
) -> Iterator[Shortfall]:
    yield from other_model(stage)
    if seen := stage.under_load:
        changed, allowed = seen.changed_images, claim.MOST_IMAGES_CHANGED
        if binomial.decide(changed, seen.images, allowed, settings.confidence) == "fail":
            yield claim.SAME_ANSWERS.unmet(changed=changed, images=seen.images)
    yield from cached([stage], run)
    yield from _lengths(tally, stage, settings)
    if unseen := list(_unseen_groups(tally, run)):
        more = " and others" * (len(unseen) > _NAMED_GROUPS)
        yield claim.EVERY_GROUP.unmet(groups=", ".join(unseen[:_NAMED_GROUPS]) + more)


def other_model(stage: StageFigures) -> Iterator[Shortfall]:
    if stage.other_models:
        names = ", ".join(stage.other_models)
        yield claim.OWN_MODEL.unmet(count=sum(stage.other_models.values()), names=names)


def cached(stages: Iterable[StageFigures], run: Run) -> Iterator[Shortfall]:
    stated = any(server.caches_replies for server in (run.server, *run.targets.values()))
    signs = ["the server answers repeated requests from a cache"] * stated
    if evidence := next(filter(None, (*signs, *map(caches.evidence, stages))), None):
        yield claim.NO_CACHE.unmet(evidence=evidence)


def altered_rows(rows: RowCounts | None, limits: Iterable[LimitResult]) -> Shortfall | None:
    """A changed row is a request that was not made, so it misses every limit, as a failure does."""
    if not rows or not rows.read:
        return None
    share = rows.changed / rows.read
    room = (x.allowed - x.misses / max(x.samples, 1) for x in limits if x.metric != "accuracy")
    if rows.left_out > claim.MOST_ROWS_LEFT_OUT * rows.read or any(0 <= r < share for r in room):
        return claim.ROWS.unmet(read=rows.read, left_out=rows.left_out, changed=rows.changed)
    return None


def mean_lengths(tally: Tally, side: str) -> tuple[float, float]:
    """The tokens a request had and was asked to have. One that asked for none got its wish.

    A target that was never asked for a length is left out, or it would dilute the one that was.
    """
    real, asked = tally[f"{side}_tokens"], tally[f"asked_{side}_tokens"]
    held = np.isin(tally["target"], tally["target"][np.isfinite(asked)]) | np.isnan(asked).all()
    if not (known := tally.ok & held & np.isfinite(real)).any():
        return 0.0, 0.0
    return float(real[known].mean()), float(np.where(np.isnan(asked), real, asked)[known].mean())


def _lengths(tally: Tally, stage: StageFigures, settings: Settings) -> Iterator[Shortfall]:
    sides = (
        ("input", claim.PROMPT_LENGTH, stage.input_length, TEMPLATE_TOKENS),
        ("output", claim.ANSWER_LENGTH, stage.output_length, 1),
    )
    for side, need, planned, may_add in sides:
        got, wanted = mean_lengths(tally, side)
        if falls_short(got, wanted) or got - wanted > max(LENGTH_TOLERANCE * wanted, may_add):
            yield need.unmet(got=got, wanted=wanted, unit="tokens", of="asked for")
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
    return bool(longest < (1 - LENGTH_TOLERANCE) * shortest_likely)


def _unseen_groups(tally: Tally, run: Run) -> Iterator[str]:
    """The scenario's classes, the dataset's labels, and what was sent only outside the window."""
    expected = [("user", name) for name in run.user_classes]
    shares = run.rows.labels if run.rows else {}
    expected += [("host", name) for name in run.targets]
    expected += [("label", name) for name, share in shares.items() if share >= claim.RARE_SHARE]
    # A label that few requests share, such as a customer's number, names no kind of traffic.
    common = max(claim.RARE_SHARE * tally.count, _NAMED_GROUPS)
    expected += [label for label, count in tally.labelled_outside.items() if count >= common]
    for name, value in dict.fromkeys(expected):
        if (name, value) not in tally.labelled and name != "phase":
            yield f"{name}={value}"


def shorter_answers(stage: StageFigures, lighter: StageFigures) -> Shortfall | None:
    """Natural answers have no length to be held to, but they should not shrink under load."""
    sizes = [(stage.output_tokens, lighter.output_tokens, "tokens")] if stage.repeats else []
    if not (stage.counts_visits or lighter.counts_visits):  # their replies are mostly polls
        sizes.append((stage.reply_characters, lighter.reply_characters, "characters"))
    for here, there, unit in sizes:
        if here and there and there.count > 1:
            deviation = max(here.deviation or 0, there.deviation or 0)
            noise = 4 * deviation * math.sqrt(1 / here.count + 1 / there.count)
            if falls_short(here.mean, there.mean, noise):
                of = "of a lighter load"
                return claim.ANSWER_LENGTH.unmet(got=here.mean, unit=unit, wanted=there.mean, of=of)
    return None


def looks_buffered(tally: Tally) -> bool:
    """Only streams whose gaps were all read can show it."""
    long = tally.ok & (tally["output_tokens"] >= caches.LONG_ANSWER) & np.isfinite(tally["ttft_ms"])
    long &= np.isnan(tally["streamed_ms"]) | (tally["gaps"] > 0)
    lumped = tally["instant_gaps"] - tally["blurred_gaps"] >= 0.7 * tally["gaps"]
    return bool(long.any() and lumped[long].mean() > 0.5)
