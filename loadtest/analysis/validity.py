"""Whether a stage's figures are the server's, and what else a reader should know about them."""

from collections.abc import Iterator

import numpy as np

from loadtest.analysis.figures import StageFigures
from loadtest.analysis.statistics import QUANTILES, Floats, quantile, ranked
from loadtest.analysis.tally import Tally
from loadtest.runs.records import StageBegan, StageEnded

# A percentile may be this far from the truth: the larger of the two.
TOLERANCE_MS, TOLERANCE_SHARE = 5.0, 0.05
# Failures that are the generator's own, and the cure for each.
GENERATOR_ERRORS = {
    "not_sent": "--max-in-flight was reached. Raise it, or lower the rate.",
    "generator_limit": "this machine ran out of open files or ports. Raise 'ulimit -n'.",
}
_MORE_CORES = "Add --processes or workers, or move the generator to an idle machine."
_LENGTH_TOLERANCE = 0.03
# In a short stage the top percentiles are single requests. A hiccup in this few gets a warning.
_FEW = 2


def reasons_invalid(
    tally: Tally, stage: StageFigures, began: StageBegan, ended: StageEnded | None
) -> Iterator[str]:
    if ended is None or ended.cut_short:
        yield "the run ended during this stage. Run it again."
    elif len(ended.health) < began.workers:
        yield "a worker was lost, and its share of the load with it. Check its log."
    elif (sent := sum(health.requests for health in ended.health)) != tally.count:
        yield f"records were lost: {sent:,} were sent and {tally.count:,} are here. Run it again."
    for kind, cure in GENERATOR_ERRORS.items():
        if count := tally.errors[kind]:
            yield f"the load was not reached: {count:,} requests were not sent because {cure}"
    if (lag := _lag_that_shows(tally)) and _lagged_requests(tally) > _FEW:
        yield f"{lag}. {_MORE_CORES}"
    blurred = tally["blurred_gaps"][tally.ok].sum()
    if blurred > max(5, 0.01 * len(tally.gaps)):
        share = blurred / max(len(tally.gaps), 1)
        yield f"the generator's event-loop lag merged {share:.0%} of the token gaps. {_MORE_CORES}"
    if stage.concurrency:
        idle = tally["send_lag_ms"][tally.started].sum() / 1000 / stage.seconds / stage.concurrency
        if idle > TOLERANCE_SHARE:
            yield (
                f"the load was not reached: users spent {idle:.0%} of the time waiting for the "
                f"generator. {_MORE_CORES}"
            )


def _lag_that_shows(tally: Tally) -> str | None:
    """Take the generator's lag out of each request, and see whether a percentile moves."""
    if not tally.ok.any():
        return None
    measured = tally.first_response_ms()[tally.ok]
    lag = _lag_ms(tally)
    reported, without_lag = ranked(measured), ranked(measured - lag)
    for name, share in QUANTILES.items():
        truth = quantile(without_lag, share)
        added = quantile(reported, share) - truth
        if added > max(TOLERANCE_MS, TOLERANCE_SHARE * truth):
            cause = (
                "event-loop lag"
                if tally["read_lag_ms"][tally.ok].sum() > lag.sum() / 2
                else "send lag"
            )
            return f"the generator's {cause} added up to {added:.0f} ms to latency at {name}"
    return None


def _lag_ms(tally: Tally) -> Floats:
    """The most that the generator can have added to each good request's first response."""
    return (tally["send_lag_ms"] * tally["scheduled"] + tally["read_lag_ms"])[tally.ok]


def _lagged_requests(tally: Tally) -> int:
    return int((_lag_ms(tally) > TOLERANCE_MS).sum())


def cautions(tally: Tally, stage: StageFigures) -> Iterator[str]:
    if stage.abandoned:
        yield "Abandoned once it could no longer pass; its latencies are lower bounds."
    elif not tally.started.any():
        yield "No request started inside the window. Lengthen --stage-time."
    elif 0 < stage.requests.ok < 20:
        yield "Under 20 requests were measured, so percentiles are rough. Lengthen --stage-time."
    if stage.valid and (lag := _lag_that_shows(tally)):
        yield f"In one or two requests {lag}. Lengthen --stage-time, so that it weighs less."
    if (
        stage.rate
        and stage.e2e_ms
        and not stage.abandoned
        and stage.seconds < stage.e2e_ms.p50 / 200
    ):
        yield "The window is too short beside one request for a queue to settle. Lengthen it."
    if stage.tokens_estimated:
        yield "The server sent no usage, so token counts, TPOT and cost per token are estimates."
    if _looks_buffered(tally):
        yield (
            "Tokens arrived in lumps, so a proxy seems to buffer the stream, and TTFT and ITL are "
            "not the server's. Turn buffering off (in nginx, 'proxy_buffering off')."
        )
    if repeats := int(tally["repeat"][tally.ok].sum()):
        yield (
            f"The dataset is too short: {repeats:,} prompts were repeats, and a prefix cache makes "
            "those look faster and cheaper than real ones. Use a longer file."
        )
    for side in ("input", "output"):
        asked, real = tally[f"asked_{side}_tokens"], tally[f"{side}_tokens"]
        known = tally.ok & np.isfinite(asked) & np.isfinite(real)
        if known.any():
            wanted, got = asked[known].mean(), real[known].mean()
            if abs(got - wanted) > max(_LENGTH_TOLERANCE * wanted, 0.5):
                yield (
                    f"Requests had {got:,.0f} {side} tokens on average, not the {wanted:,.0f} "
                    "asked for. The figures hold for the real length."
                )
    if (stage.generator.cpu_share or 0) > 0.9:
        yield f"The generator used over 90% of a core, which is near its limit. {_MORE_CORES}"
    if stage.generator.clock == "read":
        yield "The kernel gave no receive timestamps, so arrivals were timed when they were read."


def _looks_buffered(tally: Tally) -> bool:
    long = tally.ok & (tally["output_tokens"] >= 8)
    lumped = tally["instant_gaps"] - tally["blurred_gaps"] >= 0.7 * tally["gaps"]
    return bool(long.any() and lumped[long].mean() > 0.5)
