import os
from pathlib import Path

import pytest

from servers import registry
from servers.errors import SetupError
from tests.servers.tools import ask, getter, gone, launched, sample_where
from tests.support import need

TOOLS = Path(os.environ.get("LOADTEST_TOOLS") or Path.home() / ".cache/loadtest-tools")
MODEL = TOOLS / "smollm2.gguf"


@pytest.fixture
def llama(monkeypatch):
    need(MODEL.exists() and (TOOLS / "llama/bin/llama-server").exists(), "run .ci/llama.sh")
    monkeypatch.setenv("PATH", str(TOOLS / "llama/bin"), prepend=os.pathsep)
    return registry.find("llama.cpp")


def test_llama_cpp_is_launched_detected_sampled_and_stopped(llama, tmp_path):
    model = str(MODEL)
    with launched(
        llama, tmp_path, model=model, args=["-c", "1024", "-np", "2", "-t", "1"]
    ) as server:
        get = getter(server.url)
        assert registry.detect(get, "openai") is llama
        facts = llama.describe(get, model)
        assert facts.version and facts.context_tokens == 512
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"messages": [question], "max_tokens": 10, "temperature": 0}
        _, reply = ask(f"{server.url}/v1/chat/completions", body)
        assert "Paris" in reply["choices"][0]["message"]["content"]
        values = sample_where(
            lambda sample: {"rss_bytes", "output_tokens"} <= set(sample.values),
            adapter=llama.name,
            model=model,
            metrics_urls=[server.url + llama.metrics_path],
            pid=server.pid,
        ).values
    assert values["output_tokens"] == reply["usage"]["completion_tokens"]
    assert values["rss_bytes"] > MODEL.stat().st_size
    assert gone(server.pid)


def test_a_file_that_is_no_model_gives_the_servers_own_words(llama, tmp_path):
    (tmp_path / "bad.gguf").write_text("not a model")

    def message():
        with (
            pytest.raises(SetupError, match="exited with code 1") as refusal,
            launched(llama, tmp_path, model=str(tmp_path / "bad.gguf")),
        ):
            pass
        return str(refusal.value)

    # On a busy machine, llama.cpp now and then exits before its logging thread has printed.
    assert any("failed to load model" in message() for _ in range(5))
