import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.figures import binomial
from loadtest.figures.statistics import GapHistogram, interval, quantile, ranked, spread


@given(st.integers(1, 400), st.floats(0, 1), st.floats(0.001, 0.999))
def test_the_binomial_tail_equals_its_sum_of_terms(samples, part, share):
    misses = int(part * samples)
    terms = (
        math.comb(samples, k) * share**k * (1 - share) ** (samples - k) for k in range(misses + 1)
    )
    assert binomial.at_most(misses, samples, share) == pytest.approx(sum(terms), abs=1e-9)


def test_the_tail_holds_for_hundreds_of_millions_of_gaps():
    samples = 200_000_000
    one_deviation_up = 0.05 * samples + math.sqrt(samples * 0.05 * 0.95)
    assert binomial.at_most(one_deviation_up, samples, 0.05) == pytest.approx(0.8413, abs=1e-3)


@pytest.mark.parametrize(("allowed", "needed"), [(0.05, 59), (0.01, 299), (0.001, 2995)])
def test_clean_samples_needed_are_the_textbook_numbers(allowed, needed):
    assert binomial.samples_needed(0, allowed, 0.95) == needed
    assert binomial.decide(0, needed, allowed, 0.95) == "pass"
    assert binomial.decide(0, needed - 1, allowed, 0.95) == "inconclusive"


def test_four_errors_in_a_hundred_fail_one_percent_and_three_do_not():
    assert [binomial.decide(k, 100, 0.01, 0.95) for k in (3, 4)] == ["inconclusive", "fail"]


def test_intervals_cover_the_true_percentile():
    rng, truth = np.random.default_rng(1), -math.log(0.05)
    found = [interval(ranked(rng.exponential(size=300)), 0.95, 0.95) for _ in range(600)]
    assert 0.94 <= np.mean([low <= truth <= high for low, high in found]) < 1


def test_too_few_samples_leave_an_interval_open():
    assert spread(ranked(np.arange(50.0)), 0.95).intervals["p99"][1] is None


@given(st.lists(st.integers(0, 10**9), min_size=1, max_size=200), st.floats(0, 1))
def test_percentiles_match_numpy_and_pooled_gaps_are_within_a_thousandth(gaps_us, share):
    values, pooled = np.array(gaps_us, float), GapHistogram()
    pooled.add(values)
    exact = np.quantile(values, share)
    assert quantile(ranked(values), share) == pytest.approx(exact)
    assert quantile(pooled, share) == pytest.approx(exact / 1000, rel=0.001)
    assert (pooled.mean(), quantile(pooled, 1)) == pytest.approx(
        (values.mean() / 1000, values.max() / 1000)
    )
