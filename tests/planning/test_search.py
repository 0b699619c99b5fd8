"""The search, through the real stage loop in virtual time, on servers whose truth is known."""

import numpy as np
import pytest

from loadtest.prediction.virtual import run_virtual
from tests.prediction.models import Slots
from tests.queue_model import Queue

QUEUES = [Queue(16, 0.48), Queue(4, 0.3)]
SLO = "ttft_p95<500ms,errors<1%"


def search(server, slo=SLO, seed=0, **flags):
    flags = {"find_capacity": True, "slo": slo, "output_tokens": 2, **flags}
    return run_virtual(server, flags, seed=seed)


def rates(run):
    return [stage.rate for stage in run.summary.stages if stage.rate]


@pytest.mark.parametrize("queue", QUEUES)
def test_the_search_ends_a_little_under_the_truth(queue):
    runs = [queue.run(seed, find_capacity=True, slo=SLO) for seed in range(7)]
    found = np.array([run.summary.verdict.capacity_rps for run in runs])
    assert 0.88 <= np.median(found) / queue.true_capacity(0.5) <= 1
    assert found.max() < queue.true_capacity(0.55) * 1.02
    assert np.median([run.seconds for run in runs]) < 600


def test_it_opens_flat_out_proves_for_a_minute_and_names_the_limit_that_breaks():
    summary = search(Slots(16, 0.48)).summary
    assert summary.stages[0].role == "flat-out"
    assert summary.signed_stage.seconds >= 60
    assert summary.verdict.limiting == "ttft_p95<500ms"
    assert summary.verdict.capacity_rps < summary.verdict.capacity_upper_rps < 45


def test_an_impossible_limit_fails_soon_because_hopeless_stages_are_abandoned():
    run = search(Slots(16, 0.48), "ttft_p95<10ms")
    verdict = run.summary.verdict
    assert (verdict.result, verdict.capacity_rps) == ("fail", None)
    assert any(stage.abandoned for stage in run.summary.stages) and run.seconds < 180


def test_no_stage_goes_over_the_highest_rate():
    summary = search(Slots(100, 0.48), "ttft_p95<1s", max_rate=20).summary
    assert max(stage.rate or stage.requests_per_s for stage in summary.stages) == 20
    assert summary.verdict.capacity_rps == pytest.approx(20, rel=0.01)
    assert summary.verdict.capacity_upper_rps is None


def test_a_proof_is_made_long_enough_for_the_strictest_limit():
    summary = search(Slots(100, 0.48), "errors<0.1%", max_rate=10).summary
    assert summary.verdict.result == "pass" and summary.signed_stage.requests.ok >= 2995


def test_too_small_a_time_budget_gives_no_conclusion():
    run = search(Slots(2, 1.0), "e2e_p95<3s,errors<1%", time_budget=120)
    assert run.summary.verdict.result == "inconclusive" and run.seconds <= 120
