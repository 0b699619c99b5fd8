import dataclasses

import pytest

from loadtest.report.spreadsheet import stages_csv
from loadtest.tools.prediction.costs import Costs
from loadtest.tools.prediction.fit import fit
from loadtest.tools.prediction.replica import Replica
from loadtest.tools.prediction.sources import read_sources
from servers.errors import SetupError
from tests.prediction.conftest import SHORT_RUN, TRUTH, record
from tests.prediction.models import Slots
from tests.virtual import run_virtual

HEADING = "input_length,output_length,concurrency,rate,ttft_ms_p50,tpot_ms_p50"


def fitted(*paths):
    return fit(read_sources([str(path) for path in paths]))


def assert_near(costs, truth, rel):
    for name, cost in dataclasses.asdict(truth).items():
        assert getattr(costs, name) == pytest.approx(cost, rel=rel), name


def test_one_short_run_gives_every_cost_and_limit(source):
    model = fitted(source)
    assert model.method == "steps"
    assert_near(model.costs, TRUTH, 0.06)
    assert len(model.checks) == 4
    assert model.error < 0.02


def test_streams_that_were_read_in_bulk_still_show_the_steps(tmp_path):
    run_virtual(Replica(TRUTH), SHORT_RUN, out=tmp_path, gaps_kept=1500)
    assert (tmp_path / "requests.jsonl").read_text().count("streamed_ms") > 100
    model = fitted(tmp_path)
    assert model.method == "steps"
    assert_near(model.costs, TRUTH, 0.1)


def test_one_stage_leaves_nothing_to_check_the_fit_on(tmp_path):
    with pytest.raises(SetupError, match="too little"):
        fitted(record(tmp_path / "run", SHORT_RUN | {"concurrency": "4"}))


def test_a_limit_that_was_never_met_is_not_made_up(tmp_path):
    limits = fitted(record(tmp_path / "run", SHORT_RUN | {"concurrency": "1,4,8"})).limits
    assert (limits.max_sequences, limits.most_running) == (None, 8)


def test_a_server_that_plans_a_step_ahead_is_seen_to(tmp_path):
    truth = Costs(**dataclasses.asdict(TRUTH), plans_ahead=True)
    model = fitted(record(tmp_path / "run", SHORT_RUN, Replica(truth)))
    assert model.costs.plans_ahead
    assert model.error < 0.03


def test_our_own_stages_csv_can_be_fitted(tmp_path):
    flags = {"rate": "1,3,6", "input-tokens": "128,512,1500", "output-tokens": "32-96"}
    summary = run_virtual(Replica(TRUTH), flags | {"arrivals": "constant"}).summary
    (table := tmp_path / "stages.csv").write_text(stages_csv(summary))
    model = fitted(table)
    assert (model.method, read_sources([str(table)]).server.simulated) == ("stages", True)
    assert model.error < 0.07  # the target for a table, in benchmarks/predict_table.py
    assert model.costs.cost_ms(500, 125_000, 10, 5000) == pytest.approx(
        TRUTH.cost_ms(500, 125_000, 10, 5000), rel=0.08
    )


def test_a_server_that_follows_no_costs_is_refused(tmp_path):
    class Moody(Slots):
        def timing(self, call):
            hold_s = (0.2, 2, 0.5, 4)[int(call.clock.now / 11) % 4] * self.rng.uniform(0.3, 1.7)
            return hold_s / 2, hold_s, call.output_tokens

    with pytest.raises(SetupError, match="cannot be fitted"):
        fitted(record(tmp_path / "run", SHORT_RUN, Moody(99, 1)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "needs input_length"),
        (f"{HEADING}\n128,64,1,,20,7\n", "too little"),
        (f"{HEADING}\n128,64,1,2,20,7\n", "line 2.*one of concurrency and rate"),
        (f"{HEADING}\n128,64,1,,fast,7\n", "line 2.*ttft_ms_p50"),
        (f"{HEADING}\n128,,1,,20,7\n", "line 2.*output_length is missing"),
        (f"{HEADING},predicted\n128,64,1,,20,7,True\n", "holds predictions"),
        (f"{HEADING},tested_replicas\n128,64,1,,20,7,3\n", "several replicas"),
        (f"{HEADING},model\n128,64,1,,20,7,a\n128,64,1,,20,7,b\n", "line 3.*second model"),
    ],
)
def test_a_table_that_cannot_be_fitted_says_why(tmp_path, text, message):
    (table := tmp_path / "table.csv").write_text(text)
    with pytest.raises(SetupError, match=message):
        fitted(table)
