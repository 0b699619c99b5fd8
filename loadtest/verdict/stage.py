"""One stage, from its records to its judgement."""

from collections.abc import Iterable, Sequence

from loadtest.config.measures import own
from loadtest.config.settings import Settings
from loadtest.cost.split import ratio_within
from loadtest.figures import delivery
from loadtest.figures.accuracy import Scored
from loadtest.figures.schema import StageFigures
from loadtest.figures.stage import figures_of
from loadtest.figures.tally import Tally
from loadtest.figures.visits import Visits
from loadtest.runs.records import Request, Run, StageBegan, StageEnded, Visit
from loadtest.runs.sample import Sample
from loadtest.verdict import cautions
from loadtest.verdict.judgement import Evidence, good_requests, judge, within_limits
from loadtest.verdict.terms import limits_of
from loadtest.verdict.validity import faults_of_the_run, lags

_UNJUDGED_ROLES = ("cost-split", "flat-out")


def measure_stage(
    began: StageBegan,
    ended: StageEnded | None,
    seconds: float,
    requests: Iterable[Request],
    samples: Sequence[Sample],
    settings: Settings,
    run: Run,
    visit_records: Iterable[Visit] = (),
    scored: Scored | None = None,
) -> StageFigures:
    """Everything but cost, over a window of `seconds`. The records are the stage's own.

    `scored` is the run's pass over its labelled images, if it made one.
    """
    plan, slo = began.stage, limits_of(run, settings)
    tally = Tally(requests, plan.warmup_s, seconds, slo, run.usual_groups, own(run.measures))
    visits = Visits(visit_records, tally, slo)
    stage = figures_of(began, ended, tally, visits, samples, settings, run, scored)
    if stage.concurrency and not (stage.tokens_estimated or run.targets):
        stage.output_cost_ratio = ratio_within(tally, stage.concurrency)
    growth = stage.rate and delivery.backlog_growth(tally, visits, plan.burst, stage.whole_pattern)
    stage.backlog_growing = bool(growth)
    evidence = Evidence(run, settings, slo, tally, visits, stage, growth or 0)
    if stage.whole_pattern and stage.carried_rps:  # a peak counts only if it met the limits itself
        busiest, peak_rps = delivery.busiest_stretch(tally, plan.burst)
        held = peak_rps > stage.carried_rps and within_limits(evidence, busiest)
        stage.peak_rps = peak_rps if held else stage.carried_rps
    if slo and stage.requests_per_s is not None and tally.started.any():
        good = int(good_requests(tally, slo).sum())
        stage.goodput_per_s = min(good / seconds, stage.requests_per_s)

    lagged = list(lags(tally, stage))
    invalid = [f"Invalid: {why}" for why in (*faults_of_the_run(tally, began, ended), *lagged)]
    stage.valid, stage.generator.lagged = not invalid, bool(lagged)
    noted = list(cautions.of_stage(tally, stage))
    stage.warnings = [*invalid, *(caution.text for caution in noted)]
    stage.concerns = [caution.text for caution in noted if caution.headline]
    if slo and plan.role not in _UNJUDGED_ROLES:
        stage.slo = judge(evidence)
    return stage
