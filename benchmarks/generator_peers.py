"""Other load generators against the reference server, for benchmarks/generator.py."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from rig import measure, reference

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rust(peers, url, streams, count):
    (program,) = peers.glob("rust-env/lib/*/site-packages/vllm/vllm-rs")
    flags = (
        f"bench serve --backend openai-chat --base-url {url} --endpoint /v1/chat/completions "
        f"--model ref --tokenizer {TOKENIZER} --dataset-name random --random-input-len 128 "
        f"--random-output-len 200 --num-prompts {count} --max-concurrency {streams} --ignore-eos "
        "--disable-tqdm --save-result --result-filename result.json"
    )

    def read(folder):
        result = json.loads((folder / "result.json").read_text())
        return result["median_ttft_ms"], result["p99_ttft_ms"]

    return [program, *flags.split()], read


def aiperf(peers, url, streams, count):
    flags = (
        f"profile --model ref --url {url} --endpoint-type chat --streaming --tokenizer {TOKENIZER} "
        f"--isl 128 --osl 200 --concurrency {streams} --request-count {count} --ui-type none "
        "--no-gpu-telemetry --no-server-metrics --artifact-dir result"
    )

    def read(folder):
        result = json.loads(next(folder.rglob("profile_export_aiperf.json")).read_text())
        return result["time_to_first_token"]["p50"], result["time_to_first_token"]["p99"]

    return [peers / "aiperf-env/bin/aiperf", *flags.split()], read


def guidellm(peers, url, streams, count):
    flags = (
        f"run --backend kind=openai_http,target={url},model=ref --disable-progress "
        f"--profile kind=concurrent,streams={streams} --constraint kind=max_requests,count={count} "
        f"--tokenizer kind=huggingface_auto,model={TOKENIZER} --output kind=json,path=result.json "
        "--data kind=synthetic_text,prompt_tokens=128,output_tokens=200"
    )

    def read(folder):
        metrics = json.loads((folder / "result.json").read_text())["benchmarks"][0]["metrics"]
        percentiles = metrics["time_to_first_token_ms"]["successful"]["percentiles"]
        return percentiles["p50"], percentiles["p99"]

    return [peers / "guidellm-env/bin/guidellm", *flags.split()], read


def peer(command, peers, streams, turns):
    """Prints the tool's figures, and returns its CPU microseconds a token under load.

    Its requests cannot be matched to the log, so its errors are differences of percentiles.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with reference(folder) as server:
            argv, read = command(peers, server.url, streams, turns * streams)
            usage = measure(argv, folder, limit_s=400)
        try:
            reported = read(folder)
        except (OSError, StopIteration):
            sys.exit(f"{argv[0]} gave no result:\n{(folder / 'output.txt').read_text()[-2000:]}")
        log = server.truth()
    began, ended, tokens = (
        log["arrived_s"][0],
        log["last_token_s"].max(),
        log["output_tokens"].sum(),
    )
    p50, p99 = reported - np.percentile((log["first_token_s"] - log["arrived_s"]) * 1000, [50, 99])
    cpu_us = usage.cpu_s_between(began, ended) / tokens * 1e6
    print(
        f"{command.__name__} at {streams}: tokens/s {tokens / (ended - began):.0f}; "
        f"µs a token {cpu_us:.1f}; TTFT p50 {p50:.2f} and p99 {p99:.2f} ms out; "
        f"MB {usage.rss_mb.max():.0f}",
        flush=True,
    )
    return cpu_us
