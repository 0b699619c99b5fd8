"""The needs of the claim that take several stages, the fleet, and what the headline is told."""

import json
import shutil

import msgspec
import pytest

from loadtest.config.slo import parse_slo
from loadtest.figures.misses import MissCount
from loadtest.runs.records import RunEnded, RunResumed, StageSetAside
from loadtest.verdict import claim
from loadtest.verdict.summary import as_last_judged, exit_code, summarise
from tests.analysis.stages import answer, concluded, evenly, failure, measured, needs, run_of
from tests.running import ROOT

SLO = "ttft_p95<500ms"


def stage(rate, slow_every=0, seconds=30, length=None, slo=SLO, **fields):
    requests = [
        answer(i / rate, **({"ttft_ms": 900} if slow_every and i % slow_every == 0 else fields))
        for i in range(rate * seconds)
    ]
    plan = {"rate": rate, "seconds": seconds, "input_length": length}
    return measured(requests, plan=plan, **({"slo": slo} if slo else {}))


def verdict(*stages, **flags):
    return concluded(list(stages), slo=SLO, **flags).verdict


@pytest.mark.parametrize(
    ("heavier", "flags", "result"),
    [
        (None, {"peak_rate": 100, "replicas": 2}, "inconclusive"),
        (None, {"average_rate": 1000, "replicas": 1}, "inconclusive"),
        (None, {"average_rate": 10, "replicas": 1}, "pass"),
        (20, {"average_rate": 1000, "replicas": 1}, "fail"),
        (20, {"peak_rate": 40, "replicas": 2}, "fail"),
        (20, {"peak_rate": 30, "replicas": 2}, "inconclusive"),
        (None, {"peak_rate": 1, "replicas": 1, "spares": 1}, "fail"),
    ],
)
def test_a_fleet_is_too_small_only_if_its_load_was_seen_to_fail(heavier, flags, result):
    found = verdict(stage(10), *([stage(heavier, 2)] if heavier else []), **flags)
    assert found.result == result and found.next_step


@pytest.mark.parametrize(
    ("error", "result"), [("connect", "inconclusive"), ("http_503", "inconclusive"), (None, "pass")]
)
def test_the_servers_failures_in_an_invalid_stage_still_count(error, result):
    requests = [failure(n / 5, error) if error and n < 30 else answer(n / 5) for n in range(150)]
    requests[-1] = failure(29.9, "not_sent")
    spoiled = measured(requests, plan={"rate": 5, "seconds": 30}, slo=SLO)
    assert not spoiled.valid and verdict(spoiled, stage(10)).result == result


@pytest.mark.parametrize(("failed", "rough"), [(12, False), (40, True)])
def test_a_rough_capacity_says_how_to_narrow_it(failed, rough):
    assert ("between 10 requests/s and" in verdict(stage(10), stage(failed, 2)).next_step) == rough


@pytest.mark.parametrize(
    ("flags", "result"),
    [
        ({"find_capacity": "true"}, "inconclusive"),
        ({"find_capacity": "true", "min_rate": 20}, "fail"),
        ({}, "fail"),
    ],
)
def test_a_search_that_tried_only_heavy_loads_has_shown_no_fail(flags, result):
    assert verdict(stage(20, 2), **flags).result == result


def test_a_search_that_its_bound_stopped_names_the_bound():
    flags = {"find_capacity": "true", "max_rate": 10, "peak_rate": 100, "replicas": 2}
    found = verdict(stage(10), stage(10), **flags)
    assert found.result == "inconclusive" and "--max-rate" in found.next_step


def test_a_search_explains_a_higher_pass():
    found = verdict(stage(10), stage(12), find_capacity="true")
    assert found.capacity_rps == 10 and "passed at 12 requests/s" in found.notes[0]


def test_a_pass_is_contradicted_by_lighter_stages_added_up():
    unsure = [stage(rate, 10, seconds=4) for rate in (5, 6, 7) for _ in range(8)]
    assert {each.slo.result for each in unsure} == {"inconclusive"}
    found = verdict(*unsure, stage(8, seconds=10))
    assert (found.result, needs(found)) == ("inconclusive", ["not contradicted"])


def test_a_lighter_load_that_could_not_tell_is_no_fail():
    found = verdict(stage(2, 10, seconds=10), stage(20, 2))
    assert found.result == "inconclusive" and "failed at 20" in found.notes[0]


def test_lengths_that_pass_alike_are_signed_for_the_longest():
    stages = [stage(10, length=str(n), input_tokens=n) for n in (128, 4096, 1024)]
    assert verdict(*stages, input_tokens="128,4096,1024").capacity_stage == 1
    assert verdict(*stages, input_tokens="128,4096,1024,8192").result == "inconclusive"


def test_natural_answers_may_not_shrink_under_load():
    found = verdict(stage(5, gaps_ms=(20,) * 30), stage(20))
    assert found.capacity_rps == 5 and "31 of a lighter load" in found.notes[0]


@pytest.mark.parametrize(
    ("fields", "cached"),
    [
        ({"repeat": True}, True),  # it could not be made new
        ({"ttft_ms": 2, "gaps_ms": (0,) * 9}, True),
        ({"first_asking_ms": 2000}, True),
        ({"first_asking_ms": 400}, False),
        ({"first_asking_ms": 280, "input_tokens": 1000, "cached_tokens": 992}, False),
    ],
)
def test_a_cache_may_not_answer_for_the_model(fields, cached):
    summary = concluded([stage(5), stage(20, **fields)], slo=SLO)
    assert summary.verdict.capacity_rps == (5 if cached else 20)
    assert ("as if from a cache" in str(summary.concerns)) == cached


def test_capacity_and_price_are_for_one_of_the_tested_replicas():
    flags = {"tested_replicas": 2, "price_per_hour": 3.6, "peak_rate": 20}
    summary = concluded([stage(10), stage(20, 2)], slo=SLO, **flags)
    found = summary.verdict
    assert (found.capacity_rps, found.capacity_upper_rps, found.replicas) == (5, 10, 4)
    assert found.cost_at_capacity.per_thousand_requests == pytest.approx(0.2)
    assert summary.stages[0].cost.per_thousand_requests == pytest.approx(0.2)


def test_failures_and_drift_reach_the_headline_without_an_slo():
    requests = [answer(i / 10, 100 + i) if i % 5 else failure(i / 10) for i in range(110)]
    soak = measured(requests, plan={"rate": 10, "warmup_s": 1}, pattern="soak")
    concerns = str(concluded([soak], run_of("soak")).concerns)
    assert "20% of the requests failed" in concerns and "TTFT p50 drifted up" in concerns
    early = measured([failure(0.5), *evenly(110, 11)], plan={"rate": 10, "warmup_s": 1})
    assert "failed in the warm-up" in str(concluded([early]).concerns)


def test_a_run_whose_last_stage_was_not_saturated_says_so():
    def warnings(*rates):
        closed = [measured(evenly(10 * r), plan={"concurrency": 4**n}) for n, r in enumerate(rates)]
        return str(concluded(closed).warnings)

    assert "not be saturated" in warnings(5, 19) and "saturated" not in warnings(5, 5)


def test_the_live_count_of_misses_is_the_verdicts():
    slo = "ttft_p95<150ms,itl_p95<30ms,tpot_p95<30ms,e2e_p95[label=a]<300ms,errors<1%"
    slow = evenly(20, ttft_ms=200, gaps_ms=(40,) * 9, labels={"label": "a"})
    requests = [*evenly(70), *slow, *(failure(i) for i in range(10))]
    for limit, found in zip(parse_slo(slo), measured(requests, slo=slo).slo.limits, strict=True):
        (count := MissCount(limit)).add(requests)
        assert (count.samples, count.misses) == (found.samples, found.misses)


@pytest.mark.parametrize(
    "text",
    ["ttft_p0.95<1s", "ttft_p095<1s", "accuracy<90%", "errors>1%", "ttft_p95[a]<1s", "valid>100%"],
)
def test_slips_in_a_limit_are_refused(text):
    with pytest.raises(ValueError, match="such as"):
        parse_slo(text)


def test_a_group_keeps_its_spelling_and_its_commas():
    first, second = parse_slo("TTFT_p95 [label = Hindi, long] <= 800 MS, accuracy > 90%")
    assert (first.text, first.threshold_ms) == ("ttft_p95[label=Hindi, long]<=800ms", 800)
    assert (second.text, second.allowed) == ("accuracy>90%", 0.1)


def test_every_need_has_a_reason_and_a_cure():
    found = [need for need in vars(claim).values() if isinstance(need, claim.Need)]
    assert found and all(need.reason and need.cure for need in found)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/data/runs/format-1-chat", tmp_path / "run")


def test_a_run_is_read_as_it_was_last_judged(folder):
    flags = json.loads((folder / "summary.json").read_text())["flags"]
    flags |= {"slo": "ttft_p50<1ms", "currency": "EUR"}
    del flags["exchange-rate"]
    (folder / "summary.json").write_text(json.dumps({"flags": flags}))
    summary = as_last_judged(folder)
    assert (summary.verdict.result, summary.pricing.exchange_rate) == ("fail", None)
    assert as_last_judged(folder, {"slo": "ttft_p50<200ms"}).verdict.result == "pass"


def test_a_resumed_run_counts_no_stage_that_was_set_aside(folder):
    def add(*events):
        with (folder / "stages.jsonl").open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(events))
        return summarise(folder)

    assert exit_code(add(RunEnded(8, "Ctrl-C ended it."), RunResumed(8, "later"))) == 4
    summary = add(StageSetAside(1, "It was cut short."), RunEnded(9))
    assert (exit_code(summary), summary.verdict.capacity_upper_rps) == (0, None)
    assert (summary.breaks[0].problem, len(summary.stages)) == ("Ctrl-C ended it.", 2)
