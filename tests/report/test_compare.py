import itertools
import json

import pytest

from loadtest.cli.compare import main
from loadtest.comparison.runs import compare, read_entry
from servers.errors import SetupError
from tests.report.folders import (
    SIGN_OFF,
    failing,
    grading,
    make_run,
    rates,
    reported,
    search,
    users,
)

SEARCH = SIGN_OFF | {"find-capacity": "true"}


@pytest.fixture
def run(tmp_path):
    return lambda name, *given, **how: make_run(tmp_path / name, *given, **how)


@pytest.fixture
def compared(capfd):
    def call(*arguments):
        code = main([*map(str, arguments), "--format", "json"])
        return code, json.loads(capfd.readouterr().out)

    return call


def regressions(found):
    return {c["figure"] for r in found["runs"] for c in r["checks"] if c["finding"] == "regression"}


@pytest.mark.parametrize("plan", [users(1, 8), rates(10, 30)], ids=["closed", "open"])
def test_runs_of_one_set_up_do_not_trip_the_gate(run, plan):
    entries = [read_entry(run(f"r{seed}", plan, seed=seed), f"r{seed}") for seed in range(10)]
    results = [compare(pair, 0.1).result for pair in itertools.permutations(entries, 2)]
    assert set(results) == {"pass"}


@pytest.mark.parametrize("plan", [users(1, 8), rates(20), rates(35)], ids=str)
def test_a_clearly_slower_server_trips_it_and_a_faster_one_does_not(run, compared, plan):
    quick, slow = run("quick", plan), run("slow", plan, service_ms=150, seed=2)
    code, found = compared(quick, slow)
    assert code == 3
    assert "e2e_ms.p50" in regressions(found)
    assert compared(slow, quick)[0] == 0


def test_a_real_change_inside_the_tolerance_passes(run, compared):
    runs = run("a", users(4)), run("b", users(4), service_ms=107)
    assert compared(*runs)[0] == 0
    assert compared(*runs, "--tolerance", "2%")[0] == 3


def test_capacity_regresses_only_when_the_ranges_are_apart(run, compared):
    baseline = run("a", search(60, 30), SEARCH)
    assert compared(baseline, run("wide", search(61, 20), SEARCH))[0] == 0
    code, found = compared(baseline, run("low", search(25, 12), SEARCH, slots=2))
    assert (code, regressions(found)) == (3, {"capacity_rps"})
    assert compared(baseline, run("unbounded", search(20), SEARCH))[0] == 4


def test_new_failures_are_a_regression_but_a_single_one_is_not(run, compared):
    baseline = run("a", rates(20))
    assert compared(baseline, run("one", rates(20), change=failing(every=400)))[0] == 0
    for every in (1, 20):
        code, found = compared(baseline, run(f"b{every}", rates(20), change=failing(every=every)))
        assert (code, regressions(found)) == (3, {"failure_rate"})


def test_lost_accuracy_is_a_regression_and_agreement_counts_each_image_once(run, compared):
    fp32 = run("fp32", users(4), kind="vision", change=grading())
    int8 = run("int8", users(4), kind="vision", change=grading(wrong=[1, 2]), service_ms=50)
    code, found = compared(fp32, int8)
    assert (code, regressions(found)) == (3, {"wrong_answers"})
    assert (found["runs"][1]["agreement"], found["runs"][1]["items_in_common"]) == (0.8, 10)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"problem": "It was interrupted."}, "incomplete"),
        ({"invalid": [0]}, "invalid"),
        ({"simulated": True}, "b is simulated and a is real"),
        ({"flags": {"output-tokens": "64"}}, "--output-tokens is 64, not 128"),
        ({"stages": users(3)}, "no load or capacity in common"),
    ],
)
@pytest.mark.parametrize("service_ms", [100, 300])
def test_unsound_or_unlike_runs_give_no_conclusion(run, compared, how, words, service_ms):
    other = run("b", **{"stages": users(1, 4), "service_ms": service_ms} | how)
    code, found = compared(run("a", users(1, 4)), other)
    assert code == 4
    assert words in " ".join([found["reason"], *found["warnings"]])
    assert not regressions(found)


def test_a_slower_run_that_is_too_short_to_judge_does_not_pass(run, compared):
    plan = users(1, seconds=0.5)
    assert compared(run("a", plan), run("b", plan, service_ms=150))[0] == 4


def test_the_same_workload_spelt_differently_draws_no_warning(run, compared):
    first = run("a", users(2), {"dataset": "/ci/1/p.csv", "think-time": "2000ms"})
    code, found = compared(first, run("b", users(2), {"dataset": "/ci/2/p.csv"}))
    assert (code, found["warnings"]) == (0, [])


def test_the_cheapest_that_passes_follows_a_later_price_and_nothing_is_rewritten(run, compared):
    dear, cheap = run("dear", rates(25), SIGN_OFF), run("cheap", rates(25), SIGN_OFF)
    free = run("free", rates(25), SIGN_OFF | {"price-per-hour": "0"}, change=failing())
    reported(cheap, {"price-per-hour": "1"})
    before = {file: file.read_bytes() for file in cheap.parent.glob("*/*")}
    assert compared(dear, cheap, free)[1]["cheapest"] == "cheap"
    assert before == {file: file.read_bytes() for file in cheap.parent.glob("*/*")}

    reported(cheap, {"price-per-hour": "1", "currency": "USD"})
    _, found = compared(dear, cheap)
    assert found["cheapest"] is None
    assert "currencies" in found["cheapest_reason"]
    assert found["summaries"][1]["verdict"]["monthly_cost"] == pytest.approx(2 * 730 * 1.18)


def test_runs_with_other_slos_are_not_ranked(run, compared):
    loose = run("loose", rates(25), SIGN_OFF | {"slo": "ttft_p95<5s"})
    _, found = compared(run("strict", rates(25), SIGN_OFF), loose)
    assert found["cheapest"] is None
    assert "SLOs of strict and loose differ" in found["warnings"][0]


def test_scaling_efficiency_is_throughput_over_n_singles(run, compared):
    runs = run("one", users(16)), run("two", users(16), slots=6)
    _, found = compared(*runs, "--tested-replicas", "1,2")
    assert [r["scaling_efficiency"] for r in found["runs"]] == pytest.approx([1, 0.75], abs=0.02)


@pytest.mark.parametrize("form", ["text", "markdown"])
def test_people_get_the_figures_and_the_caveats(run, capfd, monkeypatch, form):
    monkeypatch.setenv("COLUMNS", "80")
    first = run("old/" + "n" * 90, rates(15), SIGN_OFF, simulated=True)
    second = run("new/" + "n" * 90, rates(15), SIGN_OFF, simulated=True, service_ms=130)
    assert main([str(first), str(second), "--format", form]) == 3
    text = capfd.readouterr().out
    assert text.count("₹5,68,524") == 2
    assert all(word in text for word in ("Simulated", "old/", "REGRESSION", "End to end p50"))


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ([], "at least two"),
        (["missing"], "not a run folder"),
        ([".", "--tolerance", "5"], "% sign"),
        ([".", "--tested-replicas", "2,4"], "must be 1"),
        ([".", "--tested-replicas", "1"], "each of the 2 runs"),
    ],
)
def test_bad_arguments_are_refused_with_the_cure(run, monkeypatch, more, words):
    monkeypatch.chdir(run("a", users(1, seconds=1)))
    with pytest.raises(SetupError, match=words):
        main([".", *more])
