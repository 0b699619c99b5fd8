"""Runs of servers with known costs, made in virtual time, for the fit to be tried on."""

import json
import shlex

import pytest

from loadtest.cli.predict import main
from loadtest.tools.prediction.replica import Replica
from servers.simulator.machine import Machine
from tests.virtual import run_virtual

TRUTH = Machine(
    step_ms=9,
    prefill_ms_per_token=0.04,
    decode_ms_per_sequence=0.25,
    context_ms_per_1k_tokens=0.15,
    attention_ms_per_million=6,
    overhead_ms=12,
    max_sequences=24,
    max_batch_tokens=1024,
    kv_cache_tokens=100_000,
)
SHORT_RUN = {
    "concurrency": "1,4,16,48",
    "input-tokens": "64-2048",
    "output-tokens": "16-96",
    "stage-time": "6s",
    "warmup-time": "1s",
}


def record(folder, flags, server=None):
    folder.mkdir()
    run_virtual(server or Replica(TRUTH), flags, out=folder)
    return folder


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return record(tmp_path_factory.mktemp("fitted") / "short", SHORT_RUN)


@pytest.fixture
def predicted(tmp_path):
    """Runs the verb, and gives its summary.json with the exit code and the folder added."""

    def run(words):
        out = tmp_path / f"predicted-{len(list(tmp_path.iterdir()))}"
        code = main([*shlex.split(words), "--out", str(out)])
        return json.loads((out / "summary.json").read_text()) | {"code": code, "folder": out}

    return run
