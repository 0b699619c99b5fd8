"""Limits on measures that are not built in, and on each of several targets, from chosen records."""

import pytest

from loadtest.config.measures import BUILT_IN, Measure, declared
from loadtest.config.slo import parse_slo
from loadtest.runs.records import Request, Server, Visit
from loadtest.verdict.terms import bound
from servers.errors import SetupError
from tests.analysis.stages import answer, concluded, measured, needs, run_of

SCORE = Measure("score", of="visit")
OPEN = {"rate": 100}


def visited(visits, slo, measure=SCORE, **flags):
    """Each visit is its scores, or the fields in which it differs from a good one."""
    requests, records, rate = [], [], len(visits) / 10
    for n, own in enumerate(visits):
        own = {"outcome": "ok", "visit_ms": 5.0, "requests": 1} | (
            own if isinstance(own, dict) else {"score": own}
        )
        scores = {"score": own.pop("score", [])}
        records.append(Visit(0, n / rate, number=n, measures=scores, **own))
        requests += [Request(0, n / rate, "ok", 5.0, visit=n)] * own["requests"]
    run = run_of(kind="route", measures=[BUILT_IN["e2e"], measure])
    return measured(requests, run=run, visits=records, slo=slo, **flags)


def scored(visits, slo):
    return visited(visits, slo).slo.limits[0]


@pytest.mark.parametrize("poor", [{"score": [0.1]}, {"outcome": "failed", "reason": "no row"}])
def test_a_visit_that_made_no_request_is_a_sample_too(poor):
    assert scored([[0.9], poor | {"requests": 0}] * 200, "score_p5>0.8").result == "fail"


def test_visits_that_made_no_request_add_no_work():
    visits = [[3.0], *[{"requests": 0}] * 9] * 100
    stage = visited(visits, "e2e_p95<1s", Measure("score", kind="work", of="visit"), plan=OPEN)
    assert stage.measures["score"].per_s == pytest.approx(30)


@pytest.mark.parametrize("slo", ["score_p5>0.8", "visit_p95<100ms"])
def test_one_visit_that_hangs_does_not_hide_those_after_it(slo):
    hung, poor = {"outcome": "cancelled", "visit_ms": 8000}, {"score": [0.1], "visit_ms": 200}
    visits = [[0.9]] * 200 + [hung] + [poor, [0.9]] * 400
    assert visited(visits, slo).slo.result == "fail"


@pytest.mark.parametrize(
    ("slo", "step", "lacks"),
    [
        ("score_p5>0.7", -2e-4, ["no drift"]),
        ("score_p5>0.7", 2e-4, []),
        ("score_p95<1.3", 2e-4, ["no drift"]),
    ],
)
def test_a_number_may_not_drift_toward_its_limit(slo, step, lacks):
    assert needs(visited([[1 + step * n] for n in range(1000)], slo)) == lacks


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
        (Measure("wer", "%", better="lower"), "wer_p95<1", "its unit"),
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


SERVERS = dict.fromkeys(("slow", "small"), Server(adapter="http", model="service"))


def pipeline(small_ms, targets=TARGETS, scores=None, tokens=None, **flags):
    """At each rate, a visit asks `slow`, which always takes 400 ms, and then `small`."""
    run, stages = run_of(kind="route", targets=SERVERS, measures=[BUILT_IN["e2e"], SCORE]), []
    flags |= {"slo": "visit_p90<600ms,score_p10>0.5", "target": targets}
    for rate, ms in small_ms.items():
        requests, visits = [], []
        score, size = {"score": [(scores or {}).get(rate, 1)]}, (tokens or {}).get(rate)
        for n in range(12 * rate):
            requests.append(Request(0, n / rate, "ok", 400, visit=n, host="slow"))
            requests[-1].output_tokens = size
            requests.append(Request(0, n / rate + 0.4, "ok", ms, visit=n, step=1, host="small"))
            visits.append(Visit(0, n / rate, "ok", 400 + ms, number=n, requests=2, measures=score))
        plan = {"rate": rate, "warmup_s": 1}
        stages.append(measured(requests, plan=plan, run=run, visits=visits, **flags))
    return concluded(stages, run, **flags).verdict


def test_no_target_is_sized_for_a_load_that_failed_for_an_unknown_cause():
    verdict = pipeline({10: 20, 40: 20}, scores={40: 0}, peak_visits=80)
    assert [target.replicas for target in verdict.targets.values()] == [8, 8]


def test_a_target_that_kept_its_pace_by_cutting_answers_showed_no_room():
    verdict = pipeline({10: 20, 40: 300}, tokens={10: 100, 40: 25}, peak_visits=80)
    assert verdict.targets["slow"].replicas == 8


def chat_among_lookups(**fields):
    """Each visit makes nine lookups of 1,000 tokens for its one chat."""
    requests = []
    for n in range(100):
        lookup = Request(0, n / 10, "ok", 5, input_tokens=1000, host="small")
        requests += [*[lookup] * 9, answer(n / 10, step=9, host="slow", **fields)]
    return measured(requests, run=run_of(targets=SERVERS), slo="e2e_p90<1s", target=TARGETS)


def test_another_targets_requests_do_not_hide_prompts_that_were_cut():
    assert needs(chat_among_lookups(input_tokens=500, asked_input_tokens=1000)) == ["lengths"]


def test_another_targets_requests_do_not_hide_a_need_for_sticky_routing():
    assert chat_among_lookups(input_tokens=1000, cached_tokens=800).relies_on_routing


def test_the_target_that_limits_is_the_one_that_slowed_and_the_other_needs_fewer_replicas():
    verdict = pipeline({10: 20, 40: 300}, peak_visits=80)
    slow, small = verdict.targets.values()
    assert (slow.limiting, slow.replicas, small.limiting, small.replicas) == (False, 2, True, 8)
    assert verdict.monthly_cost == (2 * 10 + 8 * 1) * 730


def test_no_target_is_blamed_for_visits_that_slowed_elsewhere():
    def stage(rate, waited_ms):
        requests, visits = [], []
        for n in range(12 * rate):
            for step, host in enumerate(SERVERS):
                ms = 20 + n % 10 + rate / 1000
                requests.append(Request(0, n / rate, "ok", ms, visit=n, step=step, host=host))
            visits.append(Visit(0, n / rate, "ok", 60 + waited_ms, number=n, requests=2))
        return measured(requests, plan={"rate": rate}, run=run, visits=visits, **flags)

    run, flags = run_of(kind="route", targets=SERVERS), {"slo": "visit_p90<1s", "target": TARGETS}
    verdict = concluded([stage(10, 0), stage(40, 2000)], run, **flags).verdict
    assert verdict.limiting and not any(target.limiting for target in verdict.targets.values())


def test_one_load_does_not_show_which_target_limits():
    assert not any(target.limiting for target in pipeline({40: 300}).targets.values())


def test_a_target_with_several_replicas_is_priced_and_sized_by_the_one():
    verdict = pipeline({10: 20}, f"{TARGETS} --tested-replicas 3", peak_visits=20)
    assert [target.replicas for target in verdict.targets.values()] == [2, 6]
    assert verdict.capacity_visits_per_s == pytest.approx(10)
    assert verdict.cost_at_capacity.per_thousand_visits == pytest.approx(13 / 36)
