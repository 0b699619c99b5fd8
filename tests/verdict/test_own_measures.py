"""Limits on measures that are not built in, and on each of several targets, from chosen records."""

import pytest

from loadtest.config.measures import BUILT_IN, Measure, declared
from loadtest.config.slo import parse_slo
from loadtest.runs.records import Request, Server, Visit
from loadtest.verdict.terms import bound
from servers.errors import SetupError
from tests.analysis.stages import concluded, measured, run_of

SCORE = Measure("score", of="visit")


def scored(visits, slo):
    """Each visit makes one request, and gives these scores."""
    starts_s = [10 * n / len(visits) for n in range(len(visits))]
    requests = [Request(0, at_s, "ok", 5.0, visit=n) for n, at_s in enumerate(starts_s)]
    records = [
        Visit(0, at_s, "ok", 5.0, number=n, requests=1, measures={"score": visits[n]})
        for n, at_s in enumerate(starts_s)
    ]
    run = run_of(kind="route", measures=[BUILT_IN["e2e"], SCORE])
    return measured(requests, run=run, visits=records, slo=slo).slo.limits[0]


@pytest.mark.parametrize(
    ("slo", "result"),
    [
        ("score_p5>0.8", "pass"),
        ("score_p5>0.9", "fail"),
        ("score_p5>=0.9", "pass"),
        ("score_p1>0.8", "fail"),
        ("score_p95<0.95", "pass"),
        ("score_p1>-2", "pass"),
    ],
)
def test_a_floor_counts_the_low_values(slo, result):
    assert scored([[-1.0 if n % 40 == 0 else 0.9] for n in range(1000)], slo).result == result


def test_many_numbers_of_one_visit_are_not_many_proofs():
    few, many = (scored([[0.9] * 100] * visits, "score_p5>0.8") for visits in (3, 30))
    assert (few.samples, few.result, many.result) == (300, "inconclusive", "pass")


def test_one_poor_number_is_not_hidden_by_its_visits_mean():
    found = scored([[1.0] * 9 + [0.0]] * 100, "score_p5>0.8")
    assert (found.result, found.observed) == ("fail", 0)


@pytest.mark.parametrize(
    ("measure", "slo", "threshold"),
    [
        (Measure("wait_s", kind="latency"), "wait_s_p95<250ms", 0.25),
        (Measure("wait_s", kind="latency"), "wait_s_p95<2", 2),
        (Measure("Wait", kind="latency"), "WAIT_p95<2s", 2000),
        (Measure("wer", "%", better="lower"), "wer_p95<5%", 0.05),
        (Measure("wer", "%", better="lower"), "wer_p95<0.05", 0.05),
        (Measure("wer", "%", better="lower"), "wer_p95<5", "its unit"),
        (Measure("wait", kind="latency"), "wait_p95<2", "its unit"),
        (Measure("wait", kind="latency"), "wait_p5>2s", "turn the sign"),
        (Measure("pages"), "ttft_p95<2s", "no ttft"),
    ],
)
def test_a_limit_is_read_in_its_measures_unit_or_refused(measure, slo, threshold):
    measures = [declared(measure, measure.kind)]
    if isinstance(threshold, str):
        with pytest.raises(SetupError, match=threshold):
            bound(parse_slo(slo), measures)
    else:
        assert bound(parse_slo(slo), measures)[0].threshold == pytest.approx(threshold)


TARGETS = "slow --host http://a:1 --price-per-hour 10 small --host http://b:1 --price-per-hour 1"


def pipeline(small_ms, targets=TARGETS, **flags):
    """At each rate, a visit asks `slow`, which always takes 400 ms, and then `small`."""
    servers = dict.fromkeys(("slow", "small"), Server(adapter="http", model="service"))
    run, stages = run_of(kind="route", targets=servers), []
    flags |= {"slo": "visit_p90<600ms", "target": targets}
    for rate, ms in small_ms.items():
        requests, visits = [], []
        for n in range(12 * rate):
            requests.append(Request(0, n / rate, "ok", 400, visit=n, host="slow"))
            requests.append(Request(0, n / rate + 0.4, "ok", ms, visit=n, step=1, host="small"))
            visits.append(Visit(0, n / rate, "ok", 400 + ms, number=n, requests=2))
        plan = {"rate": rate, "warmup_s": 1}
        stages.append(measured(requests, plan=plan, run=run, visits=visits, **flags))
    return concluded(stages, run, **flags).verdict


def test_the_target_that_limits_is_the_one_that_slowed_and_the_other_needs_fewer_replicas():
    verdict = pipeline({10: 20, 40: 300}, peak_visits=80)
    slow, small = verdict.targets.values()
    assert (slow.limiting, slow.replicas, small.limiting, small.replicas) == (False, 2, True, 8)
    assert verdict.monthly_cost == (2 * 10 + 8 * 1) * 730


def test_one_load_does_not_show_which_target_limits():
    assert not any(target.limiting for target in pipeline({40: 300}).targets.values())


def test_a_target_with_several_replicas_is_priced_and_sized_by_the_one():
    verdict = pipeline({10: 20}, f"{TARGETS} --tested-replicas 3", peak_visits=20)
    assert [target.replicas for target in verdict.targets.values()] == [2, 6]
    assert verdict.capacity_visits_per_s == pytest.approx(10)
    assert verdict.cost_at_capacity.per_thousand_visits == pytest.approx(13 / 36)
