"""A resumed run is the same run: it keeps every failure, and refuses any changed input."""

import json
import signal
import subprocess
import sys
import time

import pytest

from tests.analysis.stages import answer, concluded, evenly, failure, measured
from tests.rules.helpers import said, write_scenario
from tests.running import Started, run

SLO = "ttft_p90<500ms"
OWN_FLAGS = """
import json
from locust import events
from helper import SIZE

WORDS = json.load(open("words.json"))

@events.init_command_line_parser.add_listener
def _(parser):
    parser.add_argument("--documents", type=int, default=1)
    parser.add_argument("--login", default="")
"""


@pytest.mark.parametrize(
    ("before_the_break", "result"),
    [
        (evenly(100), "pass"),
        ([*evenly(50), *(failure(n / 5) for n in range(50))], "inconclusive"),
        ([*evenly(100), *(failure(10 + n / 50) for n in range(50))], "inconclusive"),
        ([answer(n / 10, ttft_ms=100 + 800 * (n % 2)) for n in range(100)], "inconclusive"),
    ],
    ids=["healthy", "failures", "failures after its window", "slow answers"],
)
def test_what_a_stage_missed_before_the_break_still_counts(before_the_break, result):
    first, again = (
        measured(r, plan={"rate": 10}, slo=SLO) for r in (before_the_break, evenly(100))
    )
    first.set_aside, first.valid, first.cut_short = "It was cut short.", False, True
    assert concluded([first, again], slo=SLO).verdict.result == result


def test_a_resume_takes_the_scenarios_own_flags_and_refuses_any_change(scripted, tmp_path):
    files = {"helper.py": "SIZE = 500\n", "words.json": '["a"]'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    visit = "self.request('POST', '/', json=self.environment.parsed_options.documents)"
    scenario = write_scenario(tmp_path, "ServiceUser", visit, OWN_FLAGS)
    server = scripted(lambda it, seen: it.whole({}))
    flags = "--documents 7 --login Top-Secret-1 --rate 5,10 --stage-time 2s --warmup-time 0s"
    first = Started(f"loadtest run {scenario} --host {server.url} {flags}", tmp_path)
    first.wait_for("Stage 2")
    first.process.send_signal(signal.SIGTERM)
    assert "loadtest resume run --login ..." in said(first.finish())
    assert not any("Top-Secret" in file.read_text() for file in first.folder.iterdir())

    def resume(flags="--login Top-Secret-1"):
        return run(f"loadtest resume run {flags}", tmp_path, out=None)

    for name, text in files.items():
        (tmp_path / name).write_text(text + " ")
        assert f"{name} has changed" in said(resume())
        (tmp_path / name).write_text(text)
    assert "--login is not as the run had it" in said(resume("--login Top-Secret-2"))
    resume()
    assert json.loads((first.folder / "summary.json").read_text())["complete"]
    assert {seen.json for seen in server.seen} == {7}


def test_the_load_ends_with_the_process_that_called_for_it(scripted, tmp_path):
    server = scripted()
    flags = f"host='{server.url}', rate=20, output_tokens=2, out='run'"
    call = f"import loadtest; loadtest.run('chat', {flags})"
    with subprocess.Popen(
        [sys.executable, "-c", call], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as caller:
        while len(server.seen) < 20 and caller.poll() is None:
            time.sleep(0.05)
        caller.kill()
    deadline = time.monotonic() + 20
    while not (summary := tmp_path / "run/summary.json").exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert json.loads(summary.read_text())["problem"] == "It was interrupted."


@pytest.mark.slow
def test_a_tune_resumes_when_its_header_is_given_again(scripted, tmp_path):
    entries = (f'[[candidate]]\nname = "{name}"\nhost = "{scripted().url}"\n' for name in "ab")
    (tmp_path / "servers.toml").write_text("".join(entries))
    flags = "--rate 10 --stage-time 2s --warmup-time 0s --output-tokens 2 --slo e2e_p50<9s"
    first = Started(
        f"loadtest tune chat --candidates servers.toml {flags} --header X-Team:a", tmp_path
    )
    first.wait_for("Sign-off of b")
    first.process.send_signal(signal.SIGTERM)
    assert "--header ..." in first.finish().text
    for header, code in (("", 2), ("--header X-Team:b", 2), ("--header X-Team:a", 0)):
        assert run(f"loadtest resume run {header}", tmp_path, out=None).code == code
