"""Before any load: mistakes get one message and exit code 2, and Locust's flags keep working."""

import os

import pytest

from tests import plugin
from tests.running import ROOT, SHORT, run
from tests.support import free_port


@pytest.mark.slow
def test_each_mistake_about_the_server_is_named(simulator, tmp_path):
    url = simulator("--api-key-env KEY --context-tokens 512", {"KEY": "right-key"}).url
    key = {"OPENAI_API_KEY": "right-key", "OPENAI_BASE_URL": url}
    for flags, env, cause in [
        (f"--host 127.0.0.1:{free_port()}", {}, "Connection refused"),
        (f"--host {url}", {"OPENAI_API_KEY": "right-key"}, "--api-key-env NAME"),
        (
            f"--host {url} --model simulated-llm --api-key-env K",
            {"K": "wrong-key"},
            "refused the key",
        ),
        (f"--host {url} --model gpt", key, "one of: simulated-llm"),
        (f"--host {url} --input-tokens 600", key, "context of 512"),
        (f"--host {url.replace('http', 'https')}", key, "plain http"),
    ]:
        result = run(f"loadtest run chat {flags}", tmp_path, env=env)
        assert result.code == 2 and cause in result.text, result.text
        assert not result.folder.exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("loadtest run chat --concurency 4", "Did you mean '--concurrency'"),
        ("loadtest run chat --api-key sk-secret", "--api-key-env"),
        (f"locust -f {ROOT}/scenarios/chat.py --headless --tax 18", "its % sign"),
        ("loadtest run chat --rate 0 --processes 2", "above 0"),
        ("loadtest run chat --concurrency 1, sk-secret", "Write lists without spaces"),
        ("loadtest run chats", "cameras, chat,"),
        ("loadtest run chat --config typo.toml", "Did you mean '--tax'"),
    ],
)
def test_a_bad_flag_is_named(command, cause, tmp_path):
    (tmp_path / "typo.toml").write_text('taxx = "18%"\n')
    result = run(command, tmp_path)
    assert result.code == 2 and cause in result.text and "sk-secret" not in result.text


def test_users_and_run_time_make_one_stage_and_no_run_is_overwritten(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "summary.json").write_text("mine")
    result = run(
        f"locust -f {ROOT}/scenarios/chat.py --headless -u 3 -r 1 -t 2s --output-tokens 20",
        tmp_path,
    )
    assert (tmp_path / "run" / "summary.json").read_text() == "mine"
    result.folder = tmp_path / "run-2"
    (stage,) = result.stages
    assert (stage["concurrency"], stage["seconds"], result.summary["complete"]) == (3, 2, True)
    assert stage["input_tokens"]["mean"] == pytest.approx(256, rel=0.03)
    assert stage["memory"]["peak_rss_bytes"] > 10e6 and stage["cache_hit_rate"] == 0
    assert result.summary["server"]["simulated"] and result.summary["server"]["cold_start_s"] > 0
    assert "simulated" in result.text.lower() and (result.folder / "server.log").exists()


def test_another_packages_adapter_is_launched(tmp_path):
    path = os.fspath(plugin.install(tmp_path))
    command = f"loadtest run chat --launch acme -u 1 --output-tokens 8 {SHORT}"
    server = run(command, tmp_path, env={"PYTHONPATH": path}).summary["server"]
    assert (server["adapter"], server["version"]) == ("acme", "acme-1.0")


def test_a_servers_module_in_the_working_directory_does_no_harm(tmp_path):
    (tmp_path / "servers.py").write_text("raise SystemExit('the wrong module')")
    bare = run(f"locust -f {ROOT}/scenarios/chat.py --headless", tmp_path)
    assert bare.code == 2 and "hides loadtest's own" in bare.text
    assert run(f"loadtest run chat -u 1 --output-tokens 8 {SHORT}", tmp_path).summary["complete"]


def test_a_mistake_in_a_scenario_is_pointed_at(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from loadtest.swarm import LlmUser\nclass Mine(LlmUser):\n"
        "    def visit(self):\n        self.chat(promt)\n"
    )
    result = run("loadtest run mine.py --output-tokens 8", tmp_path)
    assert result.code == 4 and "mine.py, line 4" in result.summary["problem"]
