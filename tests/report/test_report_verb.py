"""`loadtest report`: a slip must not open the gate, or undo a signed judgement unseen."""

import csv
import json

import numpy as np
import pytest

from loadtest.cli.report import main
from servers.errors import SetupError
from tests.report.folders import HOSTILE, rates, reported

PASSES, FAILS = "e2e_p50<1s", "ttft_p50<1ms"


@pytest.fixture
def signed(run):
    reported(path := run("signoff", rates(20), {"slo": PASSES}))
    return path


@pytest.fixture
def report(capfd):
    def call(*arguments):
        code = main(list(map(str, arguments)))
        return code, " ".join(capfd.readouterr().out.split())

    return call


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_repeated_limits_add_up(signed, report):
    assert report(signed, "--slo", FAILS, "--slo", PASSES)[0] == 3
    assert json.loads((signed / "summary.json").read_bytes())["terms"]["slo"] == [FAILS, PASSES]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--slo", ""), "--slo is empty"), (("--peak-users", "5"), "--peak-users")],
)
def test_a_flag_with_no_effect_is_refused_and_nothing_is_replaced(signed, report, flags, cause):
    report(signed)
    before = (signed / "summary.json").read_bytes()
    with pytest.raises(SetupError, match=cause):
        report(signed, *flags)
    assert (signed / "summary.json").read_bytes() == before


def test_replacing_a_judgement_is_said_first(signed, report):
    assert "Replaced" not in report(signed)[1]
    _, text = report(signed, "--slo", FAILS)
    assert text.startswith("Replaced: This replaces the earlier judgement (PASS)")
    # With no flag it goes back to the run's own, which is a change too.
    _, text = report(signed)
    assert text.startswith("Replaced: This replaces the earlier judgement (FAIL)")
    assert f"--slo was '{FAILS}' and is now '{PASSES}'" in text


def test_a_newer_run_of_the_same_name_is_said_first(signed, run, report, compared):
    second, third = run("signoff-2", rates(2)), run("signoff-3", rates(2))
    (signed.parent / "signoff-4").mkdir()
    for older in (signed, second):
        _, text = report(older)
        assert text.startswith("Newer run:")
        assert "signoff-3 stands beside it" in text
    assert "Newer" not in report(third)[1]
    assert "signoff-3" in compared(third, signed)[1]["warnings"][0]


def test_out_leaves_the_signed_files_alone(signed, run, report, tmp_path):
    before, out = contents(signed), tmp_path / "what" / "if"
    code, text = report(signed, "--slo", FAILS, "--out", out)
    assert (code, contents(signed)) == (3, before)
    assert "Replaced" not in text
    assert "**FAIL.**" in (out / "report.md").read_text("utf-8")
    with pytest.raises(SetupError, match="holds another run"):
        report(signed, "--out", run("other", rates(2)))


@pytest.mark.parametrize("flag_first", [False, True])
def test_the_requests_csv_gives_the_reports_percentiles_and_changes_nothing(
    signed, report, flag_first
):
    (stage,) = reported(signed, {"slo": FAILS}).stages
    before = contents(signed)
    assert report(*[signed, "--requests-csv"][:: -1 if flag_first else 1])[0] == 3
    with (signed / "requests.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["in_window"] == "true"]
    assert np.quantile([float(r["ttft_ms"]) for r in rows], 0.95) == pytest.approx(
        stage.ttft_ms.p95
    )
    assert before.items() <= contents(signed).items()


def test_the_requests_csv_holds_no_formula_and_spares_the_records(hostile, report, tmp_path):
    report(hostile, "--requests-csv", path := tmp_path / "rows.csv")
    with path.open(encoding="utf-8", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert any(cell.startswith(f"'{HOSTILE[:10]}") for cell in cells)
    assert not any(cell.startswith(tuple("=+@")) for cell in cells)
    with pytest.raises(SetupError, match="records"):
        report(hostile, "--requests-csv", hostile / "requests.jsonl")
