"""Streams that are read in bulk, against the reference server's own log."""

import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

from loadtest.transport.bulk import BulkReads
from loadtest.transport.sockets import When
from tests.running import ROOT, Started

# Any load is then too much to read token by token.
FORCED = "\nfrom loadtest.transport import bulk\nbulk._MOST_CPU_SHARE = bulk._FEW = 0\n"


@pytest.mark.quiet
@pytest.mark.parametrize("natural", [False, True])
def test_first_and_last_tokens_stay_exact_and_a_stall_shows(
    natural, refserver, tmp_path, monkeypatch
):
    (tmp_path / "forced.py").write_text((ROOT / "scenarios/chat.py").read_text() + FORCED)
    (tmp_path / "rows.txt").write_text("\n".join(f"question {n}" for n in range(5000)))
    if natural:
        monkeypatch.setenv("NATURAL", "1")
    server = refserver(itl_ms=50)
    started = Started(
        f"loadtest run forced.py --host {server.url} --concurrency 200 --output-tokens 40 "
        "--warmup-time 2s --stage-time 3s" + " --dataset rows.txt" * natural,
        tmp_path,
    )
    started.wait_for("Stage 1")
    time.sleep(3.5)
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(0.2)
    server.process.send_signal(signal.SIGCONT)
    result = started.finish()

    truth, first = server.truth(), result.summary["stages"][0]
    answers = [r for r in result.requests() if r["outcome"] == "ok" and r["start_s"] > 2]
    assert 0.2 < np.mean(["gaps_us" in r for r in answers]) < 0.8
    for ours, logged in (("ttft_ms", "first_token_s"), ("e2e_ms", "last_token_s")):
        true_ms = np.array([(row[logged] - row["arrived_s"]) * 1000 for row in truth])
        errors_ms = [np.abs(true_ms - r[ours]).min() for r in answers]
        assert np.percentile(errors_ms, 95) < 1
    assert result.stage["tpot_ms"]["p50"] == pytest.approx(50, rel=0.01)
    assert result.stage["itl_ms"]["p50"] == pytest.approx(50, rel=0.01)
    assert result.stage["achieved_concurrency"] == pytest.approx(200, rel=0.05)
    longest_ms = 1000 * max(row["longest_gap_s"] for row in truth)
    assert first["itl_ms"]["max"] == pytest.approx(longest_ms, rel=0.1)


@pytest.mark.parametrize(
    ("ended_at", "chunks", "hold"), [(10.1, 200, True), (9.9, 200, False), (10.1, 150, False)]
)
def test_only_an_ending_before_its_turn_casts_doubt_on_the_lengths(ended_at, chunks, hold):
    class Stream:
        due = 10.0
        response = SimpleNamespace(
            settled=True, fault=None, expected_chunks=200, times=[0] * chunks, at=ended_at
        )

    bulk = BulkReads(sockets=None)
    for _ in range(20):
        bulk.dismiss(Stream(), missed_in=When.CLOSED)
    assert bulk.lengths_hold == hold
