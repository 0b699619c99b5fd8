import pytest

from loadtest.cost.prices import replicas_needed
from loadtest.figures.schema import Pricing
from loadtest.runs.sample import Sample
from loadtest.verdict.sign_off import sign_off
from tests.analysis.stages import evenly, measured, settings_of

SLO = "ttft_p95<500ms"
RUPEES = Pricing(
    price_per_hour=2.5,
    currency="INR",
    exchange_rate=88,
    tax=0.18,
    hourly_cost=259.6,
    output_cost_ratio=4,
)
KINDS = {
    "pass": {},
    "fail": {"ttft_ms": 900},
    "invalid": {"ttft_ms": 900, "read_lag_ms": 800},
}


def verdict_of(results, samples=(), seconds=10, **flags):
    """`results` maps each stage's rate to how it went."""
    stages = [
        measured(
            evenly(seconds * rate, seconds, **KINDS[kind]),
            plan={"rate": rate, "index": index, "seconds": seconds},
            slo=SLO,
            samples=samples,
        )
        for index, (rate, kind) in enumerate(results.items())
    ]
    return sign_off(stages, settings_of(slo=SLO, **flags), RUPEES, None)


@pytest.mark.parametrize(
    ("results", "result", "capacity", "upper"),
    [
        ({10: "pass", 20: "pass", 30: "fail"}, "pass", 20, 30),
        ({10: "pass", 20: "fail", 30: "pass"}, "pass", 10, 20),
        ({10: "fail", 20: "pass"}, "fail", None, 10),
        ({1: "pass", 10: "pass"}, "pass", 10, None),  # ten requests are too few to pass
        ({1: "pass", 10: "fail"}, "inconclusive", None, 10),
        ({10: "pass", 20: "invalid"}, "pass", 10, None),
        ({10: "invalid"}, "inconclusive", None, None),
    ],
)
def test_capacity_is_the_highest_pass_with_no_failure_below(results, result, capacity, upper):
    verdict = verdict_of(results)
    assert (verdict.result, verdict.capacity_rps, verdict.capacity_upper_rps) == (
        result,
        capacity,
        upper,
    )


def test_a_search_signs_only_for_a_load_that_a_second_stage_confirms_over_a_minute():
    assert verdict_of({10: "pass", 20: "fail"}, find_capacity="true").result == "inconclusive"
    assert verdict_of({10: "pass", 11: "pass"}, find_capacity="true").result == "inconclusive"
    assert verdict_of({10: "pass", 11: "pass"}, seconds=30, find_capacity="true").capacity_rps == 10


def test_the_bill_worked_by_hand():
    verdict = verdict_of(
        {10: "pass", 20: "fail"}, peak_rate=20, average_rate=5, headroom="20%", spares=1
    )
    # 20 / (10 × 0.8) is 2.5, so three and a spare; 4 × 730 h × $2.50 × 88 is ₹6,42,400.
    bill = verdict.bill
    assert (bill.replicas, bill.before_tax, bill.tax, bill.total) == (4, 642400, 115632, 758032)
    assert verdict.cost_at_capacity.per_million_tokens == pytest.approx(259.6 / 3.6)
    assert verdict.cost_at_average.per_million_tokens == pytest.approx(8 * 259.6 / 3.6)
    assert verdict.cost_at_capacity.per_million_output_tokens == pytest.approx(
        4 * 259.6 / 4.68, rel=0.01
    )


@pytest.mark.parametrize(("replicas", "result"), [(2, "fail"), (3, "pass")])
def test_a_planned_fleet_must_carry_the_peak(replicas, result):
    verdict = verdict_of({10: "pass", 20: "fail"}, peak_rate=20, spares=1, replicas=replicas)
    assert (verdict.result, verdict.replicas) == (result, 3)


def test_a_peak_that_exactly_fits_needs_no_extra_replica():
    assert replicas_needed(2.1, 1.0, 0.3, 0) == 3


def test_the_broken_limit_is_named_with_what_the_telemetry_suggests():
    full = {"kv_cache_fraction": 0.99, "waiting": 7, "gpu_utilisation": 0.2}
    samples = [Sample(t, full | {"preemptions": t}) for t in range(10)]
    verdict = verdict_of({10: "pass", 20: "fail"}, samples)
    assert verdict.limiting == SLO
    assert all(
        word in str(verdict.hints) for word in ("KV cache was full", "preempted", "queued", "idle")
    )
