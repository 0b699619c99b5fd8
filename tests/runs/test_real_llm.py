"""The whole job on real LLM servers with SmolLM2-135M-Instruct."""

import json
import os

import numpy as np
import pytest

from loadtest.runs.folder import Reader
from tests.running import Started, run
from tests.servers.test_real_llama import MODEL, TOOLS
from tests.support import need

# Beside other tests, a real model on two cores can take longer over one answer than a window lasts.
pytestmark = [pytest.mark.slow, pytest.mark.quiet]


def on_llama(command, tmp_path, out="run", warmup_s=0):
    """With no warm-up, the window holds each user's first request, however slow the machine."""
    need(MODEL.exists() and (TOOLS / "llama/bin/llama-server").exists(), "run .ci/llama.sh")
    return run(
        f"{command} --warmup-time {warmup_s}s --launch llama.cpp --model {MODEL} "
        "--server-args '-c 4096 -np 4 -t 1'",
        tmp_path,
        env={"PATH": f"{TOOLS / 'llama/bin'}{os.pathsep}{os.environ['PATH']}"},
        out=out,
    )


def test_llama_cpp_is_load_tested_and_priced(tmp_path):
    result = on_llama(
        "loadtest run chat --concurrency 1,3 --input-tokens 96 --output-tokens 12 "
        "--stage-time 8s --price-per-hour 1",
        tmp_path,
    )
    assert result.summary["complete"] and not result.summary["server"]["simulated"]
    for stage in result.stages:
        assert stage["requests"]["ok"] and not stage["errors"] and not stage["tokens_estimated"]
        assert stage["input_tokens"]["mean"] == pytest.approx(96, rel=0.03)
        assert stage["output_tokens"]["mean"] == 12
        assert stage["memory"]["peak_rss_bytes"] > MODEL.stat().st_size
        assert stage["cost"]["per_million_tokens"] > 0


def test_on_llama_cpp_a_shared_prefix_hits_the_cache(tmp_path):
    # TTFT is not compared: a BLAS build's fixed cost for any prompt hides most of the saving.
    command = "loadtest run rag -u 1 --input-tokens 300 --output-tokens 2 --stage-time 8s"
    shared, unshared = (
        on_llama(f"{command} --shared-prefix {share}%", tmp_path, f"r{share}", warmup_s=1).stage
        for share in (95, 0)
    )
    assert shared["cache_hit_rate"] == pytest.approx(0.94, abs=0.05)  # less the template's end
    assert unshared["cache_hit_rate"] < 0.15  # the template's start alone


def test_on_llama_cpp_rows_with_a_schema_come_back_as_valid_json(tmp_path):
    fields = {"mood": {"enum": ["glad", "sad"]}, "urgent": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    shape = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": schema}}
    with (tmp_path / "rows.jsonl").open("w") as rows:
        for number in range(200):
            asked = [{"role": "user", "content": f"Order {number} is late. Sort this ticket."}]
            print(json.dumps({"messages": asked, "response_format": shape}), file=rows)
    result = on_llama(
        "loadtest run chat --dataset rows.jsonl -u 2 --stage-time 3s --save-text",
        tmp_path,
    )
    answers = [json.loads(r["answer"]) for r in result.requests() if r["outcome"] == "ok"]
    assert answers and all(answer["mood"] in ("glad", "sad") for answer in answers)
    assert result.stage["valid_answers"]["share"] == 1
    assert "valid" in (result.folder / "report.md").read_text().lower()


@pytest.mark.timeout(1500)
def test_counts_and_ttft_agree_with_vllms_own_metrics(tmp_path):
    if not (python := os.environ.get("LOADTEST_VLLM_PYTHON")):
        pytest.skip("set LOADTEST_VLLM_PYTHON to a Python that has vLLM")
    arguments = os.environ.get("LOADTEST_VLLM_ARGS", "--max-model-len 2048")
    result = Started(
        "loadtest run chat --launch vllm --model HuggingFaceTB/SmolLM2-135M-Instruct "
        f"--server-python {python} --server-args '{arguments}' --concurrency 1,4 "
        "--input-tokens 128 --output-tokens 5 --stage-time 30s --price-per-hour 1",
        tmp_path,
    ).finish(1400)
    print(result.text)
    reader = Reader(result.folder)
    ours, theirs = list(reader.requests()), reader.samples()[-1].values
    assert {request.outcome for request in ours} == {"ok"}
    mean_ttft_ms = np.mean([request.ttft_ms for request in ours])
    their_ttft_ms = theirs["ttft_seconds"] / theirs["ttft_count"] * 1000
    print(f"{len(ours)} requests, TTFT {mean_ttft_ms:.1f} ms; vLLM {their_ttft_ms:.1f}: {theirs}")
    assert len(ours) == theirs["ttft_count"]
    assert sum(request.input_tokens for request in ours) == theirs["input_tokens"]
    assert sum(request.output_tokens for request in ours) == theirs["output_tokens"]
    assert mean_ttft_ms == pytest.approx(their_ttft_ms, rel=0.05, abs=10)
    assert result.stage["input_tokens"]["mean"] == pytest.approx(128, rel=0.03)
