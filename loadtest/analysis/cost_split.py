"""Measuring what an output token costs in input tokens.

Three closed-loop stages run at one concurrency: the run's own lengths, a quarter of the input, and
a quarter of the output. The server's time for a request, 1 / throughput, is fitted as
a × input tokens + b × output tokens + a constant, and the ratio is b / a.
"""

from collections.abc import Sequence

import numpy as np

from loadtest.analysis.figures import StageFigures

SHRINK = 4
# A smaller saving than this share of a request's time cannot be told from noise.
_SMALLEST_EFFECT = 0.03


def mixes(input_tokens: float, output_tokens: float) -> list[tuple[int, int]]:
    inputs, outputs = round(input_tokens), round(output_tokens)
    fewer_inputs, fewer_outputs = max(inputs // SHRINK, 1), max(outputs // SHRINK, 1)
    return [(inputs, outputs), (fewer_inputs, outputs), (inputs, fewer_outputs)]


def output_cost_ratio(stages: Sequence[StageFigures]) -> float | None:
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
