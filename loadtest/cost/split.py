"""What an output token costs in input tokens. Where that cannot be measured, there is no split.

In a closed loop the server's time is fitted as a × input tokens + b × output tokens + a constant
for each request, and the ratio is b / a. The points are either three stages that were run for this
(the run's own lengths, a quarter of the input, a quarter of the output), or stretches of one stage
whose requests differ enough in length.
"""

from collections.abc import Sequence

import numpy as np

from loadtest.figures.schema import StageFigures
from loadtest.figures.tally import Tally

SHRINK = 4
# A smaller saving than this share of a request's time cannot be told from noise.
_SMALLEST_EFFECT = 0.03
# A stretch has this many requests a user, so that those in flight at its ends weigh little.
_ROUNDS_A_STRETCH, _FEWEST_STRETCHES = 2, 12
# The fit must explain this much of how stretches differ, or what its ends blur would bias it. And
# each cost must be this many standard errors over zero, which puts the ratio within a third.
_EXPLAINED, _DEVIATIONS = 0.9, 8


def mixes(input_tokens: float, output_tokens: float) -> list[tuple[int, int]]:
    inputs, outputs = round(input_tokens), round(output_tokens)
    fewer_inputs, fewer_outputs = max(inputs // SHRINK, 1), max(outputs // SHRINK, 1)
    return [(inputs, outputs), (fewer_inputs, outputs), (inputs, fewer_outputs)]


def output_cost_ratio(stages: Sequence[StageFigures]) -> float | None:
    """Of the stages that were run for it, or else of the one that delivered most."""
    loads = [stage for stage in stages if stage.valid and stage.role != "cost-split"]
    busiest = max(loads, key=lambda stage: stage.requests_per_s or 0, default=None)
    return _between_stages(stages) or (busiest.output_cost_ratio if busiest else None)


def ratio_within(tally: Tally, users: int) -> float | None:
    """For a closed loop. Each stretch runs from one first token to another."""
    first_s, end_s = (tally["start_s"] + tally[name] / 1000 for name in ("ttft_ms", "e2e_ms"))
    done = (tally["ok"] > 0) & np.isfinite(first_s + tally["input_tokens"] + tally["output_tokens"])
    order = np.flatnonzero(done)[np.argsort(first_s[done])]
    cuts = np.flatnonzero(tally.inside(first_s[order]))[:: _ROUNDS_A_STRETCH * users]
    if len(cuts) <= _FEWEST_STRETCHES or tally.failed.any():
        return None
    edges_s, first_s, end_s = first_s[order][cuts], first_s[order], end_s[order]
    # Tokens come evenly from a request's first to its end, so their total bends only at those.
    pace = tally["output_tokens"][order] / np.maximum(end_s - first_s, 1e-6)
    bends = np.argsort(bends_s := np.concatenate([first_s, end_s]))
    flow = np.concatenate([pace, -pace])[bends].cumsum()[:-1] * np.diff(bends_s[bends])
    outputs = np.interp(edges_s, bends_s[bends], np.append(0, flow.cumsum()))
    inputs = tally["input_tokens"][order].cumsum()[cuts]
    work = np.diff([inputs, outputs]).T
    work, seconds = work - work.mean(axis=0), np.diff(edges_s) - np.diff(edges_s).mean()
    costs, left, rank, _ = np.linalg.lstsq(work, seconds, rcond=None)
    if rank < 2 or left[0] > (1 - _EXPLAINED) * (seconds**2).sum():
        return None
    errors = np.sqrt(np.diag(np.linalg.inv(work.T @ work)) * left[0] / (len(seconds) - 3))
    return float(costs[1] / costs[0]) if (costs > _DEVIATIONS * errors).all() else None


def _between_stages(stages: Sequence[StageFigures]) -> float | None:
    """None unless all three stages are sound, and both kinds of token showed a cost."""
    rows, seconds = [], []
    for stage in stages:
        sound = stage.valid and not stage.requests.failed and not stage.tokens_estimated
        if stage.role != "cost-split" or stage.set_aside or not sound:
            continue
        if stage.input_tokens and stage.output_tokens and stage.requests_per_s:
            rows.append([stage.input_tokens.mean, stage.output_tokens.mean, 1.0])
            seconds.append(1 / stage.requests_per_s)
    if len(rows) != 3 or (np.ptp(rows, axis=0)[:2] < 0.25 * np.array(rows[0][:2])).any():
        return None
    per_input, per_output, _ = np.linalg.lstsq(np.array(rows), np.array(seconds), rcond=None)[0]
    savings = np.array([per_input, per_output]) * np.ptp(rows, axis=0)[:2]
    return float(per_output / per_input) if savings.min() > _SMALLEST_EFFECT * seconds[0] else None
