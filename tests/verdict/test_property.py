"""The real plan, stage loop and analysis, on generated servers under every pattern."""

import pytest

from loadtest.tools.prediction.replica import Replica
from servers.simulator.machine import Machine
from tests.verdict.servers import FAULTS, PATTERNS, sign_off, wrongly_passes
from tests.virtual import run_virtual


def assert_signs_no_more_than_it_delivered(summary):
    if (stage := summary.signed_stage) and stage.concurrency:
        assert summary.verdict.capacity == stage.concurrency and not summary.verdict.capacity_rps
    elif stage:
        assert summary.verdict.capacity_rps <= 1.031 * stage.requests_per_s
        assert summary.verdict.capacity_rps <= stage.requests.ok / stage.seconds


@pytest.mark.slow
def test_few_runs_that_miss_by_a_tenth_pass(tmp_path):
    cases = [(pattern, fault) for pattern in PATTERNS for fault in FAULTS]
    passed = []
    for seed, (pattern, fault) in enumerate(2 * cases):
        summary, shape = sign_off(pattern, fault, seed + seed // len(cases), tmp_path)
        assert_signs_no_more_than_it_delivered(summary)
        assert summary.verdict.result == "pass" or summary.verdict.next_step
        passed += [(pattern, fault)] * wrongly_passes(pattern, fault, summary, shape)
    assert len(passed) <= 0.05 * 2 * len(cases), passed


@pytest.mark.slow
def test_runs_at_four_fifths_of_capacity_pass_in_one_try(tmp_path):
    missed = []
    for seed, pattern in enumerate(20 * PATTERNS):
        summary, _ = sign_off(pattern, None, seed, tmp_path)
        assert_signs_no_more_than_it_delivered(summary)
        missed += [(pattern, summary.verdict.reason)] * (summary.verdict.result != "pass")
    assert len(missed) <= 0.05 * 20 * len(PATTERNS), missed


def test_the_smooth_tpot_of_a_batching_server_is_judged_in_a_minute():
    """Its true TPOT p95 is 17 ms at 32 requests/s, 24 ms at 40, and 28 ms at 43."""
    machine = Machine(
        step_ms=6.5, prefill_ms_per_token=0.02, decode_ms_per_sequence=0.05, max_sequences=512
    )
    flags = {"input-tokens": 512, "output-tokens": 128, "stage-time": 60, "slo": "tpot_p95<25ms"}

    def passes(rate):
        runs = (run_virtual(Replica(machine), flags | {"rate": rate}, seed=n) for n in range(5))
        return sum(run.summary.verdict.result == "pass" for run in runs)

    assert passes(32) >= 4
    assert passes(43) == 0
