"""One-off jobs. Expected figures are worked by hand."""

import pytest

from servers.errors import SetupError
from tests.budget.plans import write_run

JOB = '[jobs.archive]\nrun = "run"\nimages = "1M"\non_demand.price_per_hour = 0.9\n'


def test_a_million_images_take_hours_and_money_and_stay_out_of_the_month(budget, tmp_path):
    write_run(tmp_path / "run", {"slo": "e2e_p90<200ms"}, images=2, cold=400)
    more = 'replicas = 4\nspot = { price_per_hour = 0.4, interruptions = "25%" }\n'
    result = budget(f'tax = "18%"\ncontingency = "10%"\n{JOB}{more}api.per_thousand_images = 1')
    job = result["jobs"]["archive"]
    # 1,000,000 / (4 × 10 images/s) + 400 s = 25,400 s; × 4 × 0.9 / 3,600 = 25.40
    assert job["hours"] == pytest.approx(25_400 / 3600)
    assert [way["before_tax"] for way in job["ways"]] == [25.40, 14.11, 1000]
    assert (job["contingency"], job["tax"], job["total"]) == (2.54, 5.03, 32.97)
    assert result["monthly"] is None


def test_a_job_needs_no_slo_and_takes_the_highest_load_that_was_kept_up(budget, tmp_path):
    write_run(tmp_path / "run", {"price-per-hour": "3.6"}, images=1)
    job = budget('[jobs.images]\nrun = "run"\nimages = 1e6\nfrom_run = true')["jobs"]["images"]
    assert (job["capacity_rps"], job["total"]) == (10, 100)


@pytest.mark.parametrize("form", ["", "--markdown", "--csv", "--html"])
def test_a_typed_capacity_is_flagged_in_every_form(budget, form):
    out = budget(JOB.replace('run = "run"', "capacity_rps = 50"), form)
    assert "NOT MEASURED" in out and "5.5" in out  # 20,000 s in hours


@pytest.mark.parametrize(
    ("plan", "run", "said"),
    [
        (JOB, {}, "its run sent none"),
        (JOB, {"images": 1, "problem": "It was stopped."}, "shows no capacity.*incomplete"),
        (JOB + "requests = 5", {}, "either images or requests"),
        (JOB + "reserved.price_per_hour = 1", {}, "reserved is not a known key"),
        ('[jobs]\nimages = "1M"', {}, r"\[jobs.NAME\]"),
    ],
)
def test_a_job_that_cannot_be_quoted_says_why(budget, tmp_path, plan, run, said):
    write_run(tmp_path / "run", {}, **run)
    with pytest.raises(SetupError, match=said):
        budget(plan)
