"""`loadtest.run()` and `loadtest.load()`, as a notebook or a test would use them."""

import csv
import json
import shutil
import subprocess
import sys
from datetime import timedelta

import pandas
import pytest

import loadtest
from tests.running import ROOT, run

CHAT = ROOT / "tests/data/runs/format-1-chat"


def test_a_run_gives_rows_whose_percentiles_are_the_reports(scripted, tmp_path, capsys):
    def answer(reply, seen):
        count = len(reply.server.seen)
        if count > 9 and count % 5 == 0:
            return reply.error(503, "Busy.")
        return reply.chat(seen, first_s=0.01 * (1 + count % 7))

    server = scripted(answer)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").touch()
    done = loadtest.run(
        "chat",
        host=server.url,
        rate=[20, 30.5],
        stage_time=timedelta(seconds=1.5),
        warmup_time=0.3,
        output_tokens=4,
        slo=["ttft_p50<5s", "errors<1%"],
        header={"X-Team": "search"},
        extra_body={"temperature": 0},
        save_text=True,
        sweep=False,
        model=None,
        out=tmp_path / "taken",
    )
    assert done.path == tmp_path / "taken-2" and done.exit_code in (3, 4)
    assert done.summary == json.loads((done.path / "summary.json").read_text())
    assert done == loadtest.load(done.path) and "Stage 2" in capsys.readouterr().err
    assert (server.seen[-1].headers["x-team"], server.seen[-1].json["temperature"]) == ("search", 0)

    frame = pandas.DataFrame(done.requests())
    assert not frame.in_window.all()
    for stage in done.summary["stages"]:
        rows = frame[frame.in_window & (frame.stage == stage["index"])]
        assert (rows.outcome == "failed").sum() == stage["requests"]["failed"] > 0
        for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
            ours = [stage[name][percentile] for percentile in ("p50", "p95", "p99")]
            assert list(rows[name].quantile([0.5, 0.95, 0.99])) == pytest.approx(ours)


@pytest.mark.parametrize(
    ("scenario", "flags", "cause"),
    [
        ("chats", {}, "no scenario 'chats'"),
        ("chat", {"concurency": 4}, "Did you mean '--concurrency'"),
        ("chat", {"tax": 0.18}, "its % sign"),
    ],
)
def test_a_run_that_cannot_start_raises(scenario, flags, cause, tmp_path):
    with pytest.raises(loadtest.SetupError, match=cause):
        loadtest.run(scenario, out=tmp_path / "run", **flags)


def test_a_released_folder_loads_with_or_without_its_summary_and_matches_the_csv(tmp_path):
    folder = shutil.copytree(CHAT, tmp_path / "run")
    whole = loadtest.load(folder)
    assert (whole.exit_code, whole.summary["verdict"]["result"]) == (0, "pass")
    (folder / "summary.json").unlink()
    assert loadtest.load(folder).requests() == whole.requests()
    assert not (folder / "summary.json").exists()
    run("loadtest report run --requests-csv rows.csv", tmp_path, out=None)
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig") as file:
        written = [float(row["ttft_ms"]) for row in csv.DictReader(file)]
    assert written == [row["ttft_ms"] for row in whole.requests()]
    with pytest.raises(loadtest.SetupError, match="not a run folder"):
        loadtest.load(tmp_path)


def test_the_caller_is_never_patched():
    program = (
        f"import sys, loadtest; loadtest.load({str(CHAT)!r}).requests();"
        "assert not sys.modules.keys() & {'gevent', 'locust'}"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
