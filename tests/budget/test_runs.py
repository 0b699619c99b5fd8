"""What a budget takes from a run folder. Expected figures are worked by hand."""

import pytest

from loadtest.runs import folder
from loadtest.tools.budget.figures import Basis
from loadtest.tools.budget.plan import read_plan
from loadtest.tools.budget.replica import Replica
from loadtest.tools.budget.serving import cost_service
from loadtest.verdict.summary import summarise
from servers.errors import SetupError
from tests.budget.plans import CHAT, FROM_RUN, PRICE, ways, write_run

SLO = {"slo": "e2e_p90<200ms"}
SIGNED = SLO | {"peak-rate": "37", "average-rate": "9", "headroom": "15%", "spares": "1"}
SIGNED |= {"price-per-hour": "2.49", "tax": "18%", "currency": "INR", "exchange-rate": "83.37"}
ASKING = '[serving.chat]\nrun = "run"\nfrom_run = true\n'
API = "api = { per_million_input_tokens = 2, per_million_output_tokens = 3"
CACHED = API + ", per_million_cached_input_tokens = 0.2 }\n"


def test_the_fixed_on_demand_fleet_equals_the_sign_off(budget, tmp_path):
    flags = {"slo": "e2e_p90<200ms", "peak-rate": "37", "average-rate": "9", "headroom": "15%"}
    flags |= {"spares": "1", "price-per-hour": "2.49", "tax": "18%"}
    write_run(tmp_path / "run", flags | {"currency": "INR", "exchange-rate": "83.37"})
    verdict = summarise(tmp_path / "run").verdict
    top = 'currency = "INR"\nexchange_rate = 83.37\ntax = "18%"\n'
    result = budget(top + FROM_RUN + PRICE + 'headroom = "15%"\nspares = 1')
    way = ways(result)["on_demand", "fixed"]
    # 10 × 730 × 2.49 × 83.37 = 1,515,416.49, and 272,774.97 of tax
    assert way["monthly_cost"] == result["monthly"]["total"] == verdict.monthly_cost == 1_788_191.46
    assert way["per_million_tokens"] == pytest.approx(verdict.cost_at_average.per_million_tokens)
    assert result["warnings"] == []
    assert "--headroom 15%" in budget(FROM_RUN + PRICE)["warnings"][0]


def test_a_run_that_was_judged_again_is_read_as_last_judged(budget, tmp_path):
    write_run(tmp_path / "run", {"slo": "e2e_p90<200ms"})
    assert budget(FROM_RUN + PRICE)["serving"]["chat"]["capacity_rps"] == 5
    again = summarise(tmp_path / "run", {"slo": "e2e_p90<400ms"})
    folder.write_json(tmp_path / "run" / "summary.json", again)
    assert budget(FROM_RUN + PRICE)["serving"]["chat"]["capacity_rps"] == 10


def test_images_are_priced_by_the_thousand(budget, tmp_path):
    write_run(tmp_path / "run", {"slo": "e2e_p90<200ms"}, images=2)
    found = ways(budget(FROM_RUN + PRICE + "api.per_thousand_images = 1"))
    # 8 replicas × 2.49 an hour, over 9 × 2 × 3,600 images
    assert found["on_demand", "fixed"]["per_thousand_images"] == pytest.approx(19.92 / 64.8)
    assert found["api", None]["monthly_cost"] == 47_304
    assert found["api", None]["per_million_tokens"] is None


@pytest.mark.parametrize("form", ["", "--markdown", "--csv", "--html"])
def test_a_simulated_or_failed_run_is_flagged_in_every_form(budget, tmp_path, form):
    flags = {"slo": "e2e_p90<200ms", "peak-rate": "37", "replicas": "2"}
    write_run(tmp_path / "run", flags, simulated=True)
    out = budget(FROM_RUN + PRICE, form)
    assert "SIMULATED" in out
    assert "did not pass (FAIL)" in out


@pytest.mark.parametrize(
    ("flags", "problem", "said"),
    [
        ({}, None, "has no SLO"),
        ({"slo": "e2e_p90<50ms"}, None, "no capacity.*'fail'"),
        ({"slo": "e2e_p90<200ms"}, "It was stopped.", "no capacity.*incomplete"),
    ],
)
def test_a_run_that_shows_no_capacity_gives_no_figure(budget, tmp_path, flags, problem, said):
    write_run(tmp_path / "run", flags, problem=problem)
    with pytest.raises(SetupError, match=f"serving.chat.run: .*{said}"):
        budget(FROM_RUN + PRICE)


@pytest.mark.parametrize("form", ["", "--markdown", "--csv", "--html"])
def test_a_predicted_run_is_flagged_in_every_form(budget, tmp_path, form):
    write_run(tmp_path / "run", SLO, predicted=True)
    out = budget(FROM_RUN + PRICE, form)
    assert out.count("PREDICTED") >= 2  # in the warnings, and beside the capacity
    assert "Approved by" not in out
    assert budget(FROM_RUN + PRICE)["serving"]["chat"]["predicted"]


@pytest.mark.parametrize(
    ("forecast", "capacity"),
    [
        ({"peak_rate": 30, "average_rate": 10}, 12),
        ({"peak_rate": 30, "average_rate": 20}, 6),
        ({"hourly_rates": [30] + [1] * 23}, 4),
    ],
)
def test_a_spikes_peak_counts_only_for_peaks_as_brief(forecast, capacity):
    chat = {"run": "run", "on_demand": {"price_per_hour": 1}, **forecast}
    service = read_plan({"serving": {"chat": chat}}).serving["chat"]
    replica = Replica(capacity_rps=4, peak_rps=12, basis=Basis(), source="")
    assert cost_service(service, replica, tax=0).capacity_rps == capacity


def test_capacity_is_for_one_of_the_replicas_that_were_tested(budget, tmp_path):
    write_run(tmp_path / "run", SLO | {"tested-replicas": "2"})
    assert budget(FROM_RUN + PRICE)["serving"]["chat"]["capacity_rps"] == 2.5


def test_a_plan_that_asks_gets_the_sign_offs_own_bill(budget, tmp_path):
    write_run(tmp_path / "run", SIGNED)
    result = budget(ASKING)
    assert result["currency"] == "INR"
    assert result["monthly"]["total"] == summarise(tmp_path / "run").verdict.monthly_cost
    assert "peak_rate = 37" in result["assumptions"][0]


def test_a_runs_flags_are_taken_however_they_were_spelt(budget, tmp_path):
    write_run(tmp_path / "run", SIGNED | {"average-rate": ".5", "exchange-rate": "83."})
    assert budget(ASKING)["serving"]["chat"]["average_rate"] == 0.5


@pytest.mark.parametrize(
    ("top", "own", "lines", "tax"),
    [
        # 10 replicas × 730 × 2.49 × 83.37, and a disk of 10 in the price's own currency
        ("", "", [1_515_416.49, 833.70], 272_925.03),
        ('currency = "INR"\nexchange_rate = 100\ntax = "0%"\n', "", [1_817_700, 1000], 0),
        (
            "",
            "peak_rate = 17\nspares = 0\non_demand.price_per_hour = 1",
            [243_440.40, 833.70],
            43_969.34,
        ),
    ],
)
def test_what_the_plan_states_wins_over_its_run(budget, tmp_path, top, own, lines, tax):
    write_run(tmp_path / "run", SIGNED)
    monthly = budget(f"{top}monthly.Disk = 10\n{ASKING}{own}")["monthly"]
    assert ([line["amount"] for line in monthly["lines"]], monthly["tax"]) == (lines, tax)


def test_a_bare_price_is_refused_where_it_could_be_in_either_currency(budget, tmp_path):
    write_run(tmp_path / "run", SIGNED)
    with pytest.raises(SetupError, match=r'monthly.Disk takes its currency, as in "10 INR"'):
        budget(f'currency = "INR"\nmonthly.Disk = 10\n{ASKING}')
    monthly = budget(f'currency = "INR"\nmonthly.Disk = "10 INR"\n{ASKING}')["monthly"]
    assert [line["amount"] for line in monthly["lines"]] == [1_515_416.49, 10]


def test_a_runs_price_is_never_relabelled_as_another_currency(budget, tmp_path):
    write_run(tmp_path / "run", SIGNED)
    with pytest.raises(SetupError, match="priced in INR, and the budget is in USD"):
        budget('currency = "USD"\n' + ASKING)


def test_cached_input_has_its_own_price_at_the_runs_share_or_the_plans(budget, tmp_path):
    write_run(tmp_path / "run", SLO, cached=231)

    def a_request(plan):
        return ways(budget(FROM_RUN + plan))["api", None]["per_request"] * 1e6

    # 77% of 300: 69 × 2 + 231 × 0.2 + 100 × 3
    assert a_request(CACHED) == pytest.approx(484.2)
    assert a_request(CACHED + 'cache_hit_rate = "50%"') == pytest.approx(630)
    assert a_request(CACHED.replace(" }", ', cache_hit_rate = "0%" }')) == pytest.approx(900)
    assert "77% of its input is cached" in budget(FROM_RUN + API + "}")["warnings"][0]
    with pytest.raises(SetupError, match=r"Add serving\.chat\.cache_hit_rate"):
        budget(CHAT + CACHED)


@pytest.mark.parametrize(
    ("change", "capacity", "micro", "typed"),
    [
        ("peak_rate = 50", 5, 900, False),
        ("output_tokens = 105", 5, 915, False),
        ("input_tokens = 600", 5, 1500, True),
        ("capacity_rps = 8", 8, 900, True),
    ],
)
def test_a_case_that_changes_one_key_keeps_its_run(
    budget, tmp_path, change, capacity, micro, typed
):
    write_run(tmp_path / "run", SLO)
    result = budget(f"{FROM_RUN}{PRICE}{API} }}\n[cases.more]\nserving.chat.{change}")
    chat = result["serving"]["chat"]
    assert (chat["run"], chat["capacity_rps"]) == (str(tmp_path / "run"), capacity)
    assert ways(result)["api", None]["per_request"] * 1e6 == pytest.approx(micro)
    assert chat["typed"] == typed == any("NOT MEASURED" in text for text in result["warnings"])


def test_a_cold_start_that_the_run_measured_reaches_the_scaling_fleet(budget, tmp_path):
    write_run(tmp_path / "run", SLO, cold=180)

    def replicas(plan):
        return budget(FROM_RUN + PRICE + plan)["serving"]["chat"]["scaling"]["replicas"]

    # 8 replicas for 9/37 of the day, and otherwise 1. With the cold start, for (180 + 45) / 900
    # longer, and 225 s more.
    assert replicas("cold_start = 0") == pytest.approx(1 + 7 * 9 / 37)
    assert replicas("") == pytest.approx(1 + 7 * (9 / 37 * 1.25 + 225 / 86_400))
