"""How true and how cheap the load generator is on one core, beside its peers.

    python benchmarks/generator.py [--peers FOLDER] [--rounds N] [--scale X] [CASE ...]

FOLDER holds the peers' environments, as benchmarks/peers/install.sh makes them. The server has a
100 ms first token, and requests are 128 tokens in and 200 out unless a case says otherwise. Each
request is matched to its line in the server's log, and an error is the difference between the two.
--scale multiplies each load, for a machine on which even the server cannot keep up with them.
CPU is that under load. Every round must meet every target, and the script exits 1 if one does not.
"""

import argparse
import json
import re
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from generator_peers import aiperf, guidellm, peer, rust
from PIL import Image
from rig import MISSED, ROOT, reference, run_loadtest, target

STALL_S = 0.2
# The scenario `chat`, with bulk reads forced on (0) or off (2) for their cost to be measured.
FORCED = """
from loadtest.transport import bulk
bulk._MOST_CPU_SHARE = bulk._MOST_LATE_SHARE = {}
"""


@dataclass(frozen=True)
class Case:
    streams: int | None
    server: dict = field(default_factory=dict)
    flags: str = "--input-tokens 128 --output-tokens 200"
    scenario: str = "chat"
    stall: bool = False
    in_bulk: bool | None = None
    must_be_valid: bool = True

    def scaled(self, factor):
        flags = re.sub(r"(?<=--rate )\d+", lambda rate: f"{int(rate[0]) * factor:g}", self.flags)
        return replace(self, streams=self.streams and round(self.streams * factor), flags=flags)


NATURAL = "--dataset prompts.jsonl --output-tokens 266"  # 200 on average
CASES = {
    "256": Case(256),
    "1536": Case(1536, stall=True),
    "4096": Case(4096, {"itl_ms": 60}, stall=True),
    "tls": Case(1024, {"tls": True}, stall=True),
    "lockstep": Case(1024, {"lockstep": True}, stall=True),
    "natural": Case(1024, {"natural": True}, NATURAL),
    "short": Case(
        None, {"ttft_ms": 20, "itl_ms": 5}, "--rate 2000 --input-tokens 32 --output-tokens 4"
    ),
    "prompts": Case(None, flags="--rate 20 --input-tokens 128000 --output-tokens 100"),
    "images": Case(None, {}, "--rate 20 --images . --output-tokens 100", "vision_chat"),
    "cost-none": Case(512, in_bulk=False),
    "cost-bulk": Case(512, in_bulk=True),
    "nagle-none": Case(512, {"nagle": True}, in_bulk=False),
    "nagle-bulk": Case(512, {"nagle": True}, in_bulk=True),
    "nagle-natural": Case(512, {"nagle": True, "natural": True}, NATURAL, in_bulk=True),
    "overload": Case(4096, {"itl_ms": 5}, must_be_valid=False),
}


def write_inputs(case, folder):
    """The files that the case's flags name. Returns its scenario."""
    if "--dataset" in case.flags:
        rows = (json.dumps({"prompt": f"{n} " + "word " * 127}) for n in range(20_000))
        (folder / "prompts.jsonl").write_text("\n".join(rows))
    if "--images" in case.flags:
        noise = np.random.default_rng(0).integers(0, 256, (1300, 1300, 3), np.uint8)
        Image.fromarray(noise).save(folder / "5mb.png")
    if case.in_bulk is None:
        return case.scenario
    source = (ROOT / "scenarios/chat.py").read_text() + FORCED.format(0 if case.in_bulk else 2)
    (folder / "forced.py").write_text(source)
    return "forced.py"


def matched(folder, log):
    """The records' columns, and the log's lines in the same order.

    One process sends to loopback, so requests arrive in the order in which they were sent.
    """
    with (folder / "run/requests.jsonl").open() as lines:
        records = [json.loads(line) for line in lines]
    log = log[sum(r["stage"] < 0 and r["outcome"] == "ok" for r in records) :]
    load = [r for r in records if r["stage"] == 0]
    for r in load:
        r["late_ms"] = r.get("send_lag_ms", 0) * r.get("scheduled", False)
        r["streamed_ms"] = r.get("streamed_ms") or sum(r.get("gaps_us", [])) / 1000
        r["sampled"] = "gaps_us" in r
    load.sort(key=lambda r: r["start_s"] + r["late_ms"] / 1000)
    # The log lacks those that the stage's end cancelled.
    load = load[: next((i for i, r in enumerate(load) if r["outcome"] != "ok"), None)]
    names = ("start_s", "ttft_ms", "e2e_ms", "streamed_ms", "late_ms", "output_tokens", "sampled")
    return {name: np.array([r[name] for r in load]) for name in names}, log[: len(load)]


def run(case, seconds):
    itl_ms = case.server.get("itl_ms", 20)
    warmup_s = 1 + 0.2 * itl_ms if case.streams else 1  # one answer, and a second
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = f"{case.flags} --warmup-time {warmup_s}s --stage-time {seconds}s"
        flags += f" --concurrency {case.streams}" if case.streams else ""
        scenario = write_inputs(case, folder)
        with reference(folder, **case.server) as server:
            if case.stall:
                server.stall_later(2 + warmup_s + seconds / 2, STALL_S)
            usage, summary = run_loadtest(server, folder, flags, scenario)
            server_cpu_s, resent = server.cpu_s(), server.resent_share()
        whole_log = server.truth()
        ours, log = matched(folder, whole_log)
    stage, began = summary["stages"][0], log["arrived_s"][0]  # a second try does not count
    inside = (ours["start_s"] >= warmup_s) & (ours["start_s"] < warmup_s + seconds)
    ours, log = {name: column[inside] for name, column in ours.items()}, log[inside]
    assert (ours["output_tokens"] == log["output_tokens"]).mean() > 0.99, "the match has slipped"

    def error_ms(name, logged):
        true_ms = (log[logged] - log["arrived_s"]) * 1000
        return np.percentile(abs(ours[name] - ours["late_ms"] - true_ms), 99)

    true_streamed_ms = (log["last_token_s"] - log["first_token_s"]) * 1000
    true_p99_ms = np.percentile(log["first_token_s"] - log["arrived_s"], 99) * 1000
    late_s, tokens = log["arrived_s"] - ours["start_s"], whole_log["output_tokens"].sum()
    cpu_s = usage.cpu_s_between(began, whole_log["last_token_s"].max())
    users = (log["last_token_s"] - log["arrived_s"]).sum() / seconds
    return {
        "valid": stage["valid"],
        "warnings": stage["warnings"],
        "tokens/s": stage["output_tokens_per_s"],
        "core %": 100 * stage["generator"]["cpu_share"],
        "longest pause ms": stage["generator"]["loop_lag_max_ms"],
        "µs a token": cpu_s / tokens * 1e6,
        "sampled %": 100 * ours["sampled"].mean(),
        "TTFT ms": error_ms("ttft_ms", "first_token_s"),
        "stage's TTFT p99 %": 100 * abs(stage["ttft_ms"]["p99"] / true_p99_ms - 1),
        "end ms": error_ms("e2e_ms", "last_token_s"),
        "TPOT %": 100 * np.percentile(abs(ours["streamed_ms"] / true_streamed_ms - 1), 99),
        "ITL %": 100 * abs(stage["itl_ms"]["p50"] / itl_ms - 1),
        "longest gap %": 100 * abs(stage["itl_ms"]["max"] / log["longest_gap_s"].max() / 1000 - 1),
        "idle %": 100 * (1 - users / case.streams) if case.streams else 0,
        "send lag ms": 0 if case.streams else np.percentile(late_s - late_s.min(), 99) * 1000,
        "MB": usage.rss_mb.max(),
        "start s": began - usage.began,
        "server µs a token": server_cpu_s / tokens * 1e6,
        "resent %": 100 * resent,
    }


def show(name, found):
    figures = (f"{key} {value:.3g}" for key, value in found.items() if isinstance(value, float))
    print(f"{name}: {'valid' if found['valid'] else 'invalid'}; {'; '.join(figures)}", flush=True)
    if not found["valid"]:
        print("   ", *found["warnings"], flush=True)


def judge(name, case, rounds):
    def worst(figure, limit, meaning):
        target(f"{name}: {meaning}", max(found[figure] for found in rounds), limit)

    wrong = [r for r in rounds if r["valid"] and (r["TTFT ms"] > 5 or r["TPOT %"] > 1)]
    target(f"{name}: valid stages with a wrong figure", len(wrong), 0)
    worst("MB", 300, "memory, MB")
    if not case.must_be_valid:
        return
    target(f"{name}: invalid stages", sum(not found["valid"] for found in rounds), 0)
    if name == "short":
        worst("send lag ms", 2, "send lag at p99 by the log, ms")
    if case.streams:
        worst("TTFT ms", 0.5, "each request's TTFT error at p99, ms")
        worst("TPOT %", 0.5, "each request's TPOT error at p99, %")
        worst("ITL %", 1, "error of ITL's p50, %")
    if case.stall:
        worst("longest gap %", 5, "error of a stall's length, %")
    if name == "1536":
        worst("start s", 2, "from the command to the load, s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "python-peers"], metavar="CASE")
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=20, help="of each stage's window")
    parser.add_argument("--scale", type=float, default=1)
    given = parser.parse_args()
    for name in filter(CASES.get, given.cases):
        case, rounds, ratios = CASES[name].scaled(given.scale), [], []
        for _ in range(given.rounds):
            rounds.append(found := run(case, given.seconds))
            show(name, found)
            if name == "1536" and given.peers:  # in turns, since a machine's speed drifts
                turns = 1 + round(given.seconds / 4)
                ratios.append(found["µs a token"] / peer(rust, given.peers, case.streams, turns))
        judge(name, case, rounds)
        if ratios:
            print("       in each round:", *(f"{ratio:.2f}" for ratio in ratios))
            target("1536: CPU a token over the Rust client's", max(ratios), 0.7)
    if given.peers and "python-peers" in given.cases:
        peer(aiperf, given.peers, 256, turns=4)
        peer(guidellm, given.peers, 256, turns=4)
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main())
