"""How true and how cheap the load generator is on one core, beside its peers.

    python benchmarks/generator.py [--peers FOLDER] [--rounds N] [CASE ...]

FOLDER holds the peers' environments, as benchmarks/peers/install.sh makes them. The server has a
100 ms first token and 20 ms gaps; requests are 128 tokens in and 200 out. An error is the tool's
reported figure minus the server's log. CPU is given under load, and for the whole command.
At 1,024 streams loadtest and the Rust client take turns, since a machine's speed drifts: the CPU
ratio is the median round's, and every round must meet the other targets. Exits 1 on a missed one.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from rig import MISSED, measure, reference, run_loadtest, target

WARMUP_S, WINDOW_S = 5, 25
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ttft_errors_ms(rows, p50, p99):
    truth = np.percentile((rows["first_token_s"] - rows["arrived_s"]) * 1000, [50, 99])
    return p50 - truth[0], p99 - truth[1]


def show(tool, streams, tokens_per_s, usage, rows, errors_ms, note=""):
    under_load_s = usage.cpu_s_between(rows["arrived_s"][0], rows["last_token_s"].max())
    cpu_us = np.array([under_load_s, usage.cpu_s[-1]]) / rows["output_tokens"].sum() * 1e6
    print(
        f"| {tool} | {streams:,} | {tokens_per_s:,.0f} | {cpu_us[0]:.1f} / {cpu_us[1]:.1f} | "
        f"{errors_ms[0]:.2f} / {errors_ms[1]:.2f} | {usage.rss_mb.max():.0f} | {note} |",
        flush=True,
    )
    return cpu_us


def ours(streams, name="loadtest", **server_options):
    with tempfile.TemporaryDirectory() as folder:
        with reference(Path(folder), **server_options) as server:
            usage, summary = run_loadtest(
                server,
                Path(folder),
                f"--concurrency {streams} --input-tokens 128 --output-tokens 200 "
                f"--warmup-time {WARMUP_S}s --stage-time {WINDOW_S}s",
            )
        rows = server.truth()
    (stage,), load = summary["stages"], rows[rows["output_tokens"] == 200]
    since_s = load["arrived_s"] - load["arrived_s"][0] - WARMUP_S
    window = load[(since_s >= 0) & (since_s < WINDOW_S)]
    errors_ms = ttft_errors_ms(window, stage["ttft_ms"]["p50"], stage["ttft_ms"]["p99"])
    true_tpot_ms = np.percentile((window["last_token_s"] - window["first_token_s"]) / 0.199, 99)
    note = "valid" if stage["valid"] else "invalid"
    return {
        "cpu_us": show(name, streams, stage["output_tokens_per_s"], usage, load, errors_ms, note),
        "valid": stage["valid"],
        "error_ms": max(map(abs, errors_ms)),
        "tpot_error": abs(stage["tpot_ms"]["p99"] / true_tpot_ms - 1),
        "shortfall": 1 - stage["output_tokens_per_s"] / (streams * 200 / 4.08),
        "rss_mb": usage.rss_mb.max(),
        "first_s": rows["arrived_s"][0] - usage.began,
        "first_load_s": load["arrived_s"][0] - usage.began,
    }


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


def peer(name, command, peers, streams):
    with tempfile.TemporaryDirectory() as name_of_folder:
        folder = Path(name_of_folder)
        with reference(folder) as server:
            argv, read = command(peers, server.url, streams, (8 if streams > 256 else 4) * streams)
            usage = measure(argv, folder, limit_s=400)
        try:
            reported = read(folder)
        except (OSError, StopIteration):
            sys.exit(f"{name} gave no result:\n{(folder / 'output.txt').read_text()[-2000:]}")
        rows = server.truth()
    tokens_per_s = rows["output_tokens"].sum() / (rows["last_token_s"].max() - rows["arrived_s"][0])
    return show(name, streams, tokens_per_s, usage, rows, ttft_errors_ms(rows, *reported))


def open_loop():
    """Lateness as the server saw it: its arrival times against the schedule in the records."""
    with tempfile.TemporaryDirectory() as folder:
        with reference(Path(folder), ttft_ms=20, itl_ms=5) as server:
            flags = "--rate 1000 --input-tokens 32 --output-tokens 4 --stage-time 20s"
            _, summary = run_loadtest(server, Path(folder), flags)
        with (Path(folder) / "run" / "requests.jsonl").open() as lines:
            due_s = np.sort([r["start_s"] for r in map(json.loads, lines) if r["stage"] == 0])
        late_s = server.truth()["arrived_s"][-len(due_s) :] - due_s
    (stage,) = summary["stages"]
    own = stage["generator"]
    print(f"1,000 requests/s: valid {stage['valid']}, {own['cpu_share']:.0%} of a core")
    target("send lag at p99, as reported", own["send_lag_ms"]["p99"], 5, " ms")
    target("send lag at p99, by the log", np.percentile(late_s - late_s.min(), 99) * 1e3, 5, " ms")


CASES = {
    "256": {"streams": 256},
    "512": {"streams": 512},
    "768": {"streams": 768},
    "1280": {"streams": 1280},
    "2048": {"streams": 2048},
    "tls-384": {"streams": 384, "name": "loadtest, TLS", "tls": True},
    "tls-600": {"streams": 600, "name": "loadtest, TLS", "tls": True},
    "tls": {"streams": 1024, "name": "loadtest, TLS", "tls": True},
    "lockstep": {"streams": 1024, "name": "loadtest, tokens in step", "lockstep": True},
}


def side_by_side(peers, count):
    rounds, ratios = [], []
    for _ in range(count):
        rounds.append(ours(1024))
        if peers:
            ratios.append(rounds[-1]["cpu_us"] / peer("vLLM's Rust client", rust, peers, 1024))
    worst = {key: np.max([found[key] for found in rounds]) for key in rounds[0]}
    target("invalid stages at 1,024 streams", sum(not found["valid"] for found in rounds), 0)
    target("shortfall from the full rate", 100 * worst["shortfall"], 1, "%")
    target("TTFT error", worst["error_ms"], 1, " ms")
    target("TPOT error at p99", 100 * worst["tpot_error"], 1, "%")
    target("peak memory", worst["rss_mb"], 300, " MB")
    target("time to the first request", worst["first_s"], 2, " s")
    print(f"       the load itself began after {worst['first_load_s']:.1f} s")
    if ratios:
        under_load, whole = np.median(ratios, axis=0)
        target("CPU a token over the Rust client's, under load", under_load, 1.25)
        target("the same for the whole command", whole, 1.25)
    return rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["1024", *CASES, "open"], metavar="CASE")
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    print("| tool | streams | tokens/s | CPU µs a token | TTFT error p50 / p99, ms | MB | stage |")
    found = side_by_side(given.peers, given.rounds) if "1024" in given.cases else []
    found += [ours(**CASES[case]) for case in given.cases if case in CASES]
    if given.peers and "2048" in given.cases:
        peer("vLLM's Rust client", rust, given.peers, 2048)
    if given.peers and "256" in given.cases:
        peer("AIPerf", aiperf, given.peers, 256)
        peer("GuideLLM", guidellm, given.peers, 256)
    wrong = [case for case in found if case["valid"] and case["error_ms"] > 5]
    target("valid stages whose TTFT is over 5 ms out", len(wrong), 0)
    if "open" in given.cases:
        open_loop()
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main())
