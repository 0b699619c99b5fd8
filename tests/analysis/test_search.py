"""The search and its statistics, on seeded queues whose truth is known."""

import numpy as np
import pytest

from tests.queue_model import Queue, run

QUEUES = [(Queue(16, 0.48), 0.5), (Queue(4, 0.3), 0.5), (Queue(64, 2.6), 0.5)]
SEARCH = {"find_capacity": "true", "stage_time": 10}


@pytest.mark.parametrize(("queue", "limit_s"), QUEUES)
def test_the_search_errs_low_and_seldom_signs_for_a_load_that_misses_by_a_tenth(queue, limit_s):
    truth, misses_by_a_tenth = queue.true_capacity(limit_s), queue.true_capacity(1.1 * limit_s)
    runs = [run(queue, seed, slo=f"ttft_p95<{limit_s}s,errors<1%", **SEARCH) for seed in range(20)]
    found = np.array([verdict.capacity_rps for verdict, _, _ in runs])
    assert 0.9 * truth <= np.median(found) <= truth
    assert (found >= misses_by_a_tenth).mean() <= 0.05
    assert max(seconds for _, _, seconds in runs) <= 1800


@pytest.mark.parametrize(("queue", "limit_s"), QUEUES)
def test_one_stage_at_a_load_that_misses_by_a_tenth_passes_at_most_one_time_in_twenty(
    queue, limit_s
):
    rate = queue.true_capacity(1.1 * limit_s)
    results = [
        run(queue, seed, slo=f"ttft_p95<{limit_s}s", rate=rate)[0].result for seed in range(150)
    ]
    assert results.count("pass") <= 0.05 * len(results)


def test_an_impossible_limit_fails_soon_because_hopeless_stages_are_abandoned():
    verdict, stages, seconds = run(Queue(16, 0.48), 0, slo="ttft_p95<10ms", find_capacity="true")
    assert (verdict.result, verdict.capacity_rps, verdict.limiting) == (
        "fail",
        None,
        "ttft_p95<10ms",
    )
    assert stages[0].abandoned and seconds < 180


def test_the_highest_rate_is_kept_to():
    verdict, stages, _ = run(Queue(100, 0.48), 0, slo="ttft_p95<1s", max_rate=20, **SEARCH)
    assert max(stage.rate for stage in stages) == verdict.capacity_rps == 20
    assert verdict.capacity_upper_rps is None


def test_a_stage_is_made_long_enough_for_the_strictest_limit():
    verdict, stages, _ = run(Queue(100, 0.48), 0, slo="errors<0.1%", max_rate=10, **SEARCH)
    assert verdict.result == "pass" and stages[-1].requests.ok >= 2995


def test_too_small_a_time_budget_gives_no_conclusion():
    verdict, _, seconds = run(
        Queue(2, 1.0), 0, slo="e2e_p95<3s,errors<1%", time_budget=120, **SEARCH
    )
    assert verdict.result == "inconclusive" and "--time-budget" in verdict.reason
    assert seconds <= 125
