"""A key belongs to one origin. What is known to be harmless is recorded, and the rest withheld."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.config.credentials import read_credentials
from loadtest.config.withholding import public_flags
from loadtest.tools.tuning.space import read_space
from servers.errors import SetupError
from tests.analysis.stages import settings_of
from tests.rules.helpers import load, said
from tests.running import Started
from tests.support import free_port


@pytest.mark.parametrize(
    ("flags", "base_url", "sent"),
    [
        ({"host": "https://api.openai.com/v1"}, "", True),
        ({"host": "http://api.openai.com"}, "", False),
        ({"host": "https://api.openai.com.example.net"}, "", False),
        ({"host": "127.0.0.1:8000"}, "", False),
        ({"host": "127.0.0.1:8000"}, "http://127.0.0.1:8000/v1", True),
        ({"host": "127.0.0.1:8001"}, "http://127.0.0.1:8000/v1", False),
        ({"launch": "vllm"}, "", False),
        ({"host": "127.0.0.1:8000", "api_key_env": "OPENAI_API_KEY"}, "", True),
    ],
)
def test_the_shells_key_goes_unasked_only_where_it_belongs(monkeypatch, flags, base_url, sent):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-shell")
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    assert bool(read_credentials(settings_of(**flags)).headers) == sent


PLACES = [
    ("server-args", "-np 8 -hft KEY"),
    ("server-args", "--api-key first KEY --port 1"),
    ("server-args", "--new-flag=KEY"),
    ("server-args", """--loader '{"depth": 2, "login": "KEY"}'"""),
    ("server-args", "--model https://me:KEY@example.net/m"),
    ("extra-body", '{"top_k": 5, "vendor": {"licence": ["KEY"]}}'),
    ("header", "X-One: ${NAME}\nX-Two: KEY ${NAME}"),
    ("host", "https://me:KEY@example.net"),
    ("host", "example.net/v1?api-version=1&KEY"),
    ("gpu-metrics-url", "http://a,http://b/metrics?code=KEY"),
]


@given(st.sampled_from(PLACES), st.from_regex(r"[A-Z][a-z]{2}[A-Za-z0-9_-]{9,20}", fullmatch=True))
def test_a_key_in_any_place_is_withheld(place, key):
    name, text = place
    shown = public_flags({name: text.replace("KEY", key)})
    assert key not in shown[name] and "***" in shown[name]
    assert public_flags(shown) == shown


def test_what_is_harmless_is_recorded_as_it_was_typed(tmp_path):
    flags = {
        "server-args": f"-c 4096 -ctk q8_0  --pooling mean --alias Big-7B -m {tmp_path}",
        "extra-body": '{"stop": ["E"], "response_format": {"key": "a"}, "reasoning_effort": "low"}',
        "header": "Authorization: Bearer ${NAME}",
        "host": "https://example.net/v1?api-version=2024-10-21",
    }
    assert public_flags(flags) == flags


def test_one_key_is_not_sent_to_every_candidate(tmp_path):
    entries = (f'[[candidate]]\nhost = "http://127.0.0.1:{port}"\n' for port in (1, 2))
    (file := tmp_path / "servers.toml").write_text("".join(entries))
    with pytest.raises(SetupError, match="would send one key to every server"):
        read_space({"api-key-env": "KEY"}, [], str(file))


def test_forked_workers_have_the_masters_keys(scripted, tmp_path):
    server = scripted()
    load(tmp_path, "chat", server, "-u 2 --processes 2 --output-tokens 2 --header X-Key:top-secret")
    assert len(server.seen) > 20 and {seen.headers["x-key"] for seen in server.seen} == {
        "top-secret"
    }


@pytest.mark.parametrize("workers_own", ["", "--header X-Key:of-the-worker"])
def test_a_worker_elsewhere_gets_no_key_from_the_master(scripted, tmp_path, workers_own):
    server, port = scripted(), free_port()
    worker = Started(
        f"loadtest run chat --worker --master-port {port} {workers_own}", tmp_path, out=None
    )
    flags = f"--master --master-bind-port {port} -u 1 --output-tokens 2"
    try:
        result = load(tmp_path, "chat", server, f"{flags} --header X-Key:of-the-master")
    finally:
        worker.process.kill()
    if workers_own:
        assert server.seen[len(server.seen) // 2].headers["x-key"] == "of-the-worker"
    else:
        assert result.code == 2 and "--header may hold a key" in said(result)
