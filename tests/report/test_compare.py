"""What `compare` shows. test_gate.py has its exit codes."""

import pytest

from loadtest.cli.compare import main
from servers.errors import SetupError
from tests.report.folders import SIGN_OFF, failing, rates, reported, users


def test_the_settings_that_differ_are_shown_and_no_others(run, compared):
    first = {"server-args": "-np 4 --mlock --ctx=8", "think-time": "2000ms", "out": "a"}
    second = {"server-args": "--ctx 8 -np 16", "idle-timeout": "5s", "out": "b"}
    _, found = compared(run("a", users(2), first), run("b", users(2), second, model="big"))
    assert found["settings"] == {
        "Model": ["tiny", "big"],
        "--idle-timeout": ["60s", "5s"],
        "Server's -np": ["4", "16"],
        "Server's --mlock": ["on", None],
    }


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
    verdict = found["summaries"][1]["verdict"]
    assert verdict["monthly_cost"] == pytest.approx(verdict["replicas"] * 730 * 1.18)


def test_runs_with_other_slos_are_not_ranked(run, compared):
    loose = run("loose", rates(25), SIGN_OFF | {"slo": "ttft_p95<5s"})
    _, found = compared(run("strict", rates(25), SIGN_OFF), loose)
    assert found["cheapest"] is None
    assert "SLOs of strict and loose differ" in found["warnings"][0]


def test_scaling_efficiency_is_throughput_over_n_singles(run, compared):
    runs = run("one", users(16)), run("two", users(16), slots=6)
    _, found = compared(*runs, "--tested-replicas", "1,2")
    assert [r["scaling_efficiency"] for r in found["runs"]] == pytest.approx([1, 0.75], abs=0.02)


def test_runs_that_were_told_their_replicas_need_no_flag_for_scaling(run, compared):
    flags = {"slo": "e2e_p50<1s"}
    two = run("two", users(16), flags | {"tested-replicas": "2"}, slots=6)
    _, found = compared(run("one", users(16), flags), two)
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
