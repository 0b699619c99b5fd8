"""A model of the server, with its error on stages that it was not fitted to."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from loadtest.runs.fit import Check
from loadtest.tools.prediction import fit_figures, fit_steps
from loadtest.tools.prediction.costs import NO_LIMIT, Costs
from loadtest.tools.prediction.limits import Limits
from loadtest.tools.prediction.measured import Measured
from loadtest.tools.prediction.regression import Evidence, solve
from loadtest.tools.prediction.sources import Sources
from loadtest.tools.prediction.trial import repeat
from servers.errors import SetupError

# A model whose median error is above this is refused. A real server's own figures differ by up to
# half as much from one run to the next.
_WORST_ERROR = 0.25
# Above this, the fit to the steps is compared with one to the stages' figures.
_GOOD_ERROR = 0.10
# Each is a fit of its own, and each stage checked is a simulation.
_MOST_FOLDS, _MOST_CHECKED = 8, 24
_FEWEST_ROWS = 4
# More tokens than this at the start of every prompt are the workload's own, not a chat template's.
_LONGEST_TEMPLATE = 96
_STAGES_TO_FIT = "--concurrency 1,4,16,64 --input-tokens 64-2048 --output-tokens 32-256"


@dataclass(frozen=True, kw_only=True)
class Model:
    method: Literal["steps", "stages"]
    costs: Costs
    limits: Limits
    checks: list[Check]

    @property
    def error(self) -> float:
        """Infinite for a model that nothing could check."""
        errors = [abs(error) for check in self.checks for error in check.errors.values()]
        return statistics.median(errors or [math.inf])

    def at_worst(self, slower: float) -> Costs:
        """Slower, and with no room beyond what was seen for a batch whose limit was never met."""
        most = self.limits.max_sequences or math.ceil(self.limits.most_running)
        return dataclasses.replace(self.costs.times(slower), max_sequences=most)


def fit(sources: Sources) -> Model:
    stages, models = sources.stages, []
    if all(stage.requests for stage in stages) and (steps := fit_steps.evidence_of(stages)):
        models.append(_checked("steps", sources, *steps))
    if fit_figures.can_fit(stages) and not (models and models[0].error < _GOOD_ERROR):
        models.append(_checked("stages", sources, *fit_figures.evidence_of(stages)))
    if not (best := min(filter(lambda m: m.checks, models), key=lambda m: m.error, default=None)):
        raise SetupError(
            "There is too little here both to fit the server and to check the fit. Measure "
            f"{_STAGES_TO_FIT}, and predict from that run."
        )
    if best.error > _WORST_ERROR:
        raise SetupError(
            f"This server cannot be fitted: on stages that it did not see, the model is out by "
            f"{best.error:.0%}, and {_WORST_ERROR:.0%} is the most allowed. It may not batch its "
            "requests, or its speed may have changed during the run. Measure the load that you "
            f"asked about, or try a fit to {_STAGES_TO_FIT}."
        )
    return best


def _known(sources: Sources, limits: Limits, plans_ahead: bool) -> Costs:
    """All but the costs themselves."""
    cached = sorted(tokens for stage in sources.stages for tokens in stage.cached)
    template = cached[len(cached) // 4]
    caching = True
    if sources.shares_prompts:
        template, caching = 0, sum(cached) > 0.05 * sum(sum(s.inputs) for s in sources.stages)
    elif template > _LONGEST_TEMPLATE:
        template = 0
    return Costs(
        max_sequences=limits.max_sequences or NO_LIMIT,
        kv_cache_tokens=limits.kv_cache_tokens or NO_LIMIT,
        max_batch_tokens=limits.max_batch_tokens,
        template_tokens=template,
        prefix_caching=caching,
        plans_ahead=plans_ahead,
    )


def _checked(
    method: Literal["steps", "stages"],
    sources: Sources,
    evidence: Evidence,
    limits: Limits,
    plans_ahead: bool = False,
) -> Model:
    stages, known = sources.stages, _known(sources, limits, plans_ahead)

    def costs_without(left_out: Sequence[int]) -> Costs:
        costs = dataclasses.replace(known, **solve(evidence.without(left_out)))
        if method == "stages":
            used = [stage for number, stage in enumerate(stages) if number not in left_out]
            return dataclasses.replace(costs, jitter_ms=fit_figures.jitter_ms(costs, used))
        return costs

    checks = []
    every = -(-len(stages) // _MOST_CHECKED)
    for turn, fold in enumerate(_folds(stages)):
        if len(evidence.without(fold).ms) >= _FEWEST_ROWS:
            costs = costs_without(fold)
            checks += [_check(stages[n], costs) for n in fold[turn % every :: every] or fold[:1]]
    return Model(method=method, costs=costs_without([]), limits=limits, checks=checks)


def _folds(stages: Sequence[Measured]) -> list[list[int]]:
    """The stages to leave out together: all those of one pair of lengths, if there are several."""
    pairs = [(stage.stage.input_length, stage.stage.output_length) for stage in stages]
    kinds = list(dict.fromkeys(pairs))
    groups = [kinds.index(pair) for pair in pairs] if len(kinds) > 2 else range(len(stages))
    folds: dict[int, list[int]] = {}
    for number, group in enumerate(groups):
        folds.setdefault(group % _MOST_FOLDS, []).append(number)
    return list(folds.values())


def _check(stage: Measured, costs: Costs) -> Check:
    predicted = repeat(stage, costs)
    # A figure that the model does not give at all is wholly wrong.
    errors = {name: predicted.get(name, 0) / ms - 1 for name, ms in stage.figures.items() if ms}
    return Check(stage=stage.name, errors={name: round(e, 4) for name, e in errors.items()})
