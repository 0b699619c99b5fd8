"""Nothing given is ignored: it has its effect, or it stops the command before any load."""

import shlex

import pytest

from loadtest.config.config_file import read_config
from loadtest.engine.refusals import without_effect
from loadtest.tasks import chat
from loadtest.tools.tuning.space import read_space
from loadtest.workload.patterns import STEADY
from servers.errors import SetupError
from tests.analysis.stages import settings_of
from tests.rules.helpers import load, said, write_scenario
from tests.running import run


@pytest.mark.parametrize(
    ("idle", "beside", "cure"),
    [
        ({"burstiness": 8}, {"rate": 1}, {"arrivals": "bursty"}),
        ({"arrivals": "constant"}, {}, {"rate": 1}),
        ({"speed_up": 3}, {}, {"trace": "a.csv"}),
        ({"time_budget": "5m"}, {}, {"sweep": "true"}),
        ({"tax": "18%"}, {}, {"price_per_hour": 1}),
        ({"spares": 1}, {}, {"slo": "errors<1%"}),
        ({"peak_rate": 9}, {"slo": "errors<1%"}, {"rate": 1}),
        ({"metrics_host": "0.0.0.0"}, {}, {"metrics_port": 9000}),
        ({"gpus": "0"}, {"host": "a"}, {"server_pid": 1}),
        ({"ca_file": "a.pem"}, {"host": "http://a"}, {"host": "https://a"}),
    ],
)
def test_a_flag_is_refused_until_it_has_what_it_needs(idle, beside, cure):
    def refused(**flags):
        return [
            n.replace("-", "_") for n in without_effect(settings_of(**flags), STEADY, chat.TASK)
        ]

    assert refused(**idle, **beside) == list(idle)
    assert refused(**idle | beside | cure) == []


CLASSES = """
from locust import task

class Other({parent}):
    {member}

    def visit(self):
        self.{call}
"""


@pytest.mark.parametrize(
    ("other", "flags", "named"),
    [
        (None, "--turns 8", "--turns would have no effect"),
        (None, "--think-time 1s", "--think-time would have no effect"),
        (None, "--precision int8", "--precision would have no effect"),
        (None, "--tags quick", "--tags has no effect"),
        (("LlmUser", "fixed_count = 1", "chat('Hi')"), "", "Other has a @task or a fixed_count"),
    ],
)
def test_what_the_scenario_cannot_use_is_refused_by_name(scripted, tmp_path, other, flags, named):
    before = (
        CLASSES.format(**dict(zip(("parent", "member", "call"), other, strict=True)))
        if other
        else ""
    )
    server = scripted()
    scenario = write_scenario(tmp_path, "LlmUser", "self.chat(self.prompt())", before)
    result = load(tmp_path, scenario, server, f"-u 1 {flags}")
    assert (result.code, server.seen) == (2, []) and named in said(result)


def test_a_task_that_the_host_lacks_is_refused_before_the_load(scripted, tmp_path):
    server = scripted(
        lambda it, seen: it.chat(seen) if "chat" in seen.path else it.error(404, "No.")
    )
    visit = "self.embed(self.prompt())\nself.chat(self.prompt())"
    result = load(tmp_path, write_scenario(tmp_path, "LlmUser, EmbeddingUser", visit), server)
    assert result.code == 2 and "makes embeddings requests" in said(result)


@pytest.mark.parametrize("table", ["loadtest-signoff", "signoff", "tool.load_test"])
def test_a_table_that_is_not_read_is_refused(tmp_path, table):
    (file := tmp_path / "a.toml").write_text("[loadtest]\nrate = 1\n[project]\n[tool.ruff]\n")
    assert read_config(str(file)) == {"rate": "1"}
    file.write_text(f"[loadtest]\nrate = 1\n[{table}]\nslo = 'errors<1%'\n")
    with pytest.raises(SetupError, match=f"line 3: '{table}' is a table that is not read"):
        read_config(str(file))


def test_a_metrics_page_is_read_behind_a_gateway_or_refused(scripted, simulator, tmp_path):
    gateway, flags = scripted(), "-u 1 --output-tokens 2 --server-metrics-url"
    result = load(tmp_path, "chat", gateway, f"{flags} {simulator().url}/metrics")
    assert result.stage["telemetry"]["peak_waiting"] == 0
    result = load(tmp_path, "chat", gateway, f"{flags} {gateway.url}/metrics")
    assert result.code == 2 and "--server-metrics-url would have no effect" in said(result)


def test_locusts_spawn_rate_sets_the_pace_at_which_users_start(scripted, tmp_path):
    result = load(tmp_path, "chat", scripted(), "-u 3 -r 2 --output-tokens 2")
    assert result.stage["window_start_s"] >= 1.5


def test_the_command_to_repeat_a_run_is_whole_or_marks_its_gaps(scripted, tmp_path):
    other = CLASSES.format(parent="ServiceUser", member="", call="request('POST', '/other')")
    scenario = write_scenario(tmp_path, "ServiceUser", "self.request('POST', '/own')", other)
    server = scripted(lambda it, seen: it.whole({}))
    host = f"{server.url}?api-version=2&code=top-secret"
    result = run(
        f"loadtest run {scenario} Other --host {host} -u 1 -t 1s --warmup-time 0s", tmp_path
    )
    words = shlex.split(result.summary["command"])
    assert "Other" in words and f"{server.url}?api-version=2&code=***" in words


@pytest.mark.parametrize(
    ("vary", "arguments"),
    [
        (
            "enable-prefix-caching=true,false",
            ["--enable-prefix-caching", "--no-enable-prefix-caching"],
        ),
        (
            'spec={"a": [1, 2], "b": "x,y"},{}',
            ["""--spec '{"a": [1, 2], "b": "x,y"}'""", "--spec '{}'"],
        ),
    ],
)
def test_each_varied_value_reaches_the_server_whole(vary, arguments):
    _, *space = read_space({"launch": "vllm", "model": "m"}, [vary], None)
    assert [candidate.flags["server-args"] for candidate in space] == arguments
