"""Nothing is assumed: a figure is measured or absent, and demand is sized in the unit proved."""

import heapq
import random
import threading
import time

import pytest

from loadtest.figures.sweep import measure_sweep
from loadtest.runs.records import Server, Visit
from loadtest.runs.sample import Sample
from loadtest.telemetry.replicas import JUMPED
from loadtest.verdict.summary import conclude
from tests.analysis.stages import answer, concluded, evenly, measured, needs, run_of, settings_of
from tests.rules.helpers import write_scenario
from tests.running import run

SLO = "e2e_p50<9s"


def signed(requests, plan, visits=(), pattern="steady", **flags):
    flags |= {"slo": SLO, "price_per_hour": 3.6}
    stage = measured(requests, plan=plan, visits=visits, pattern=pattern, **flags)
    return concluded([stage], **flags)


def test_a_closed_loop_signs_for_users_and_for_no_rate():
    verdict = signed(evenly(130), {"concurrency": 8}, peak_users=100).verdict
    assert (verdict.capacity_users, verdict.capacity_rps, verdict.replicas) == (8, None, 13)
    by_rate = signed(evenly(130), {"concurrency": 8}, peak_rate=100).verdict
    assert (by_rate.replicas, by_rate.monthly_cost) == (None, None)
    assert "--peak-users" in by_rate.next_step
    planned = signed(evenly(130), {"concurrency": 8}, peak_rate=10, replicas=9).verdict
    assert planned.result == "inconclusive"


@pytest.mark.parametrize("peak", [{"peak_users": 200}, {"peak_rate": 3000}])
def test_cameras_are_counted_whole(peak):
    requests = evenly(299, ttft_ms=10, gaps_ms=())  # the window's edge lost one frame of 300
    visits = [Visit(0, r.start_s, "ok", 10, number=n, requests=1) for n, r in enumerate(requests)]
    assert (
        signed(requests, {"concurrency": 2}, visits, "cameras", fps=15, **peak).verdict.replicas
        == 100
    )


def jobs(rate, done_a_second):
    """Each visit polls ten times a second until one worker has done its job."""
    requests, visits, free_at = [], [], 0
    for n in range(round(30 * rate)):
        start = n / rate
        free_at = max(free_at, start) + 1 / done_a_second
        polls = round((free_at - start) * 10) + 1
        asked = {"ttft_ms": 1, "gaps_ms": (), "visit": n}
        requests += [answer(start + k / 10, step=k, **asked) for k in range(polls)]
        waited = {"think_ms": (polls - 1) * 100, "came_back": "to poll"}
        visits.append(Visit(0, start, "ok", polls, number=n, requests=polls, **waited))
    return requests, {"rate": rate, "warmup_s": 2, "seconds": 20}, visits


def test_a_scenario_that_polls_is_signed_and_priced_in_visits():
    verdict = signed(*jobs(3, 4), peak_visits=20).verdict
    assert (verdict.capacity_rps, verdict.capacity_visits_per_s, verdict.replicas) == (None, 3, 7)
    cost = verdict.cost_at_capacity
    assert (cost.per_thousand_visits, cost.per_request) == (pytest.approx(1 / 3), None)
    assert signed(*jobs(3, 4), peak_rate=20).verdict.replicas is None


def test_visits_that_pile_up_between_their_requests_are_a_backlog():
    verdict = signed(*jobs(5.2, 4)).verdict
    assert verdict.result == "fail" and needs(verdict)[0] == "no backlog"


@pytest.mark.slow
def test_a_sweep_finds_a_job_services_ceiling_in_jobs(scripted, tmp_path):
    ends, lock = [0], threading.Lock()

    def serve(it, seen):
        if seen.path == "/jobs":
            with lock:
                ends.append(max(ends[-1], time.monotonic()) + 0.1)
                return it.whole({"id": len(ends) - 1})
        return it.whole({"done": time.monotonic() > ends[seen.json["id"]]})

    visit = """
        job = self.request("POST", "/jobs").json()
        while not self.request("POST", "/status", json=job).json()["done"]:
            self.think()
    """
    scenario = write_scenario(tmp_path, "ServiceUser", visit)
    flags = "--sweep --think-time 50ms --stage-time 3s --time-budget 40s"
    host = scripted(serve).url
    summary = run(f"loadtest run {scenario} --host {host} {flags}", tmp_path).summary
    sweep = summary["sweep"]
    assert (sweep["unit"], sweep["max_rps"]) == ("visits", pytest.approx(10, rel=0.1))
    assert "visit_p95<" in sweep["next_command"]
    assert summary["stages"][-1]["visit_ms"]["p50"] > 100  # a job's time, though spent in think()


@pytest.mark.parametrize(
    ("samples", "addresses"), [([Sample(1, {JUMPED: 1})], 1), ([], 3)], ids=["metrics", "dns"]
)
def test_an_address_that_shows_several_replicas_is_not_signed_as_one(samples, addresses):
    def verdict(**flags):
        stage = measured(evenly(150), plan={"rate": 15}, slo=SLO)
        tested = run_of(server=Server(adapter="vllm", model="m", addresses=addresses))
        return conclude(tested, settings_of(slo=SLO, **flags), [stage], samples, None).verdict

    assert needs(verdict()) == ["one replica"]
    assert verdict(tested_replicas=3).capacity_rps == 5
    assert verdict(tested_replicas=1).capacity_rps == 15


@pytest.mark.parametrize(
    ("first", "later", "flags", "replicas"),
    [
        ({"cached_tokens": 0}, {"cached_tokens": 900}, {}, None),
        ({}, {"reuses": True}, {}, None),
        ({"cached_tokens": 0}, {"cached_tokens": 900}, {"routing": "sticky"}, 5),
        ({"cached_tokens": 0}, {"cached_tokens": 900}, {"tested_replicas": 2, "peak_rate": 10}, 2),
        ({"cached_tokens": 750}, {"cached_tokens": 750}, {}, 5),  # every replica has that prefix
        ({"cached_tokens": 0}, {"cached_tokens": 0, "reuses": True}, {}, 5),
    ],
)
def test_a_fleet_counts_on_cache_hits_only_if_its_routing_is_known(first, later, flags, replicas):
    requests = [
        answer(n / 10, step=n % 2, input_tokens=1000, **(later if n % 2 else first))
        for n in range(100)
    ]
    verdict = signed(requests, {"rate": 5}, **{"peak_rate": 45} | flags).verdict
    assert (verdict.result, verdict.replicas) == ("pass", replicas)


def slots(count, lengths, seed=1):
    """An output token holds a slot for 100 times as long as an input token."""
    rng, free, requests = random.Random(seed), [n / 10 for n in range(count)], []
    while (start := heapq.heappop(free)) < 125:
        inputs, outputs = lengths(rng)
        request = answer(start, inputs / 10, (10,) * outputs, input_tokens=inputs)
        heapq.heappush(free, start + request.e2e_ms / 1000)
        requests.append(request)
    return signed(requests, {"concurrency": count, "warmup_s": 2, "seconds": 120})


def varied(rng):
    return rng.randrange(100, 4000), rng.randrange(5, 40)


def test_the_split_is_measured_from_lengths_that_vary_and_is_otherwise_absent():
    assert slots(1, varied).pricing.output_cost_ratio == pytest.approx(100, rel=0.05)
    cost = slots(1, lambda rng: (1000, 20)).stages[0].cost
    assert cost.per_million_tokens
    assert not (cost.per_million_input_tokens or cost.per_million_output_tokens)


@pytest.mark.parametrize("count", [2, 4, 16])
def test_a_split_that_overlapping_requests_blur_is_near_the_truth_or_absent(count):
    ratios = [slots(count, varied, seed).pricing.output_cost_ratio for seed in range(5)]
    assert all(ratio is None or ratio == pytest.approx(100, rel=1 / 3) for ratio in ratios)


def test_a_sweep_takes_no_knee_from_another_models_replies():
    own = measured(evenly(50), plan={"rate": 5})
    fallback = measured(evenly(200, other_model="small"), plan={"rate": 20, "index": 1})
    assert measure_sweep([own, fallback], "loadtest run chat --sweep").knee_stage == 0
