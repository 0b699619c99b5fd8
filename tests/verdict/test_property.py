"""The real plan, stage loop and analysis, on generated servers under every pattern."""

import pytest

from tests.verdict.servers import FAULTS, PATTERNS, sign_off, wrongly_passes


def assert_signs_no_more_than_it_delivered(summary):
    if stage := summary.signed_stage:
        assert summary.verdict.capacity_rps <= 1.031 * stage.requests_per_s
        assert (
            stage.concurrency or summary.verdict.capacity_rps <= stage.requests.ok / stage.seconds
        )


@pytest.mark.slow
def test_few_runs_that_miss_by_a_tenth_pass(tmp_path):
    cases = [(pattern, fault) for pattern in PATTERNS for fault in FAULTS]
    passed = []
    for seed, (pattern, fault) in enumerate(2 * cases):
        summary, capacity = sign_off(pattern, fault, seed + seed // len(cases), tmp_path)
        assert_signs_no_more_than_it_delivered(summary)
        assert summary.verdict.result == "pass" or summary.verdict.next_step
        passed += [(pattern, fault)] * wrongly_passes(pattern, fault, summary, capacity)
    assert len(passed) <= 0.05 * 2 * len(cases), passed


def test_runs_at_four_fifths_of_capacity_pass_in_one_try(tmp_path):
    missed = []
    for seed, pattern in enumerate(5 * PATTERNS):
        summary, _ = sign_off(pattern, None, seed, tmp_path)
        assert_signs_no_more_than_it_delivered(summary)
        missed += [(pattern, summary.verdict.reason)] * (summary.verdict.result != "pass")
    assert len(missed) <= 0.05 * 5 * len(PATTERNS), missed
