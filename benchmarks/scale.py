"""Long runs and large files: memory over time, a million-row trace, a million-request report.

    python benchmarks/scale.py [long] [trace] [report]

Exits 1 on a missed target.
"""

import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
from rig import LOADTEST, MISSED, measure, reference, run_loadtest, target

from loadtest.runs.folder import Reader
from loadtest.runs.records import Health, RunEnded, Stage, StageBegan, StageEnded

MILLION = 1_000_000
LENGTHS = "--input-tokens 128 --output-tokens 200"


def long(folder):
    """The peak comes after the load, when the stage's records are read back."""
    loads_mb = []
    for seconds in (25, 250):
        (own := folder / str(seconds)).mkdir()
        with reference(own) as server:
            usage, _ = run_loadtest(server, own, f"-u 1024 {LENGTHS} --stage-time {seconds}s")
        loads_mb.append(usage.rss_mb[usage.times < usage.began + seconds + 5].max())
        print(f"{seconds} s: {loads_mb[-1]:.0f} MB under load, {usage.rss_mb.max():.0f} at most")
    target("peak memory of the long run", usage.rss_mb.max(), 300, " MB")
    target("its memory under load over the short run's", loads_mb[1] / loads_mb[0], 1.1)


def trace(folder):
    """In Azure's layout, whose dates are the slowest part to read."""
    rng = np.random.default_rng(0)
    offsets = rng.exponential(1e4, MILLION).cumsum().astype("timedelta64[us]")
    times = np.datetime_as_string(np.datetime64("2023-11-16T18:00") + offsets)
    with (folder / "trace.csv").open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for time, inputs in zip(times, rng.integers(100, 2000, MILLION), strict=True):
            file.write(f"{time.replace('T', ' ')}0,{inputs},40\n")
    with reference(folder) as server:
        argv = [LOADTEST, "run", "replay", "--host", server.url, "--trace", "trace.csv"]
        usage = measure(argv, folder, limit_s=25)
    rows = server.truth()
    first_s = rows["arrived_s"][rows["output_tokens"] == 40][0]
    target("time to the trace's first row", first_s - usage.began, 15, " s")
    target("peak memory", usage.rss_mb.max(), 300, " MB")


def report(folder):
    """A real run's records, with 199 gaps each, repeated until they are a million."""
    with reference(folder) as server:
        run_loadtest(server, folder, f"-u 256 {LENGTHS} --stage-time 5s --slo itl_p99<50ms")
    run, encode = folder / "run", msgspec.json.Encoder().encode_lines
    records = [record for record in Reader(run).requests() if record.stage == 0][:500]
    with (run / "requests.jsonl").open("wb") as file:
        for first in range(0, MILLION, len(records)):
            for number, record in enumerate(records, first):
                record.start_s = number / 250
            file.write(encode(records))
    seconds = MILLION / 250
    events = [
        StageBegan(Stage(concurrency=1024, seconds=seconds, warmup_s=0), 0, 1),
        StageEnded(0, seconds, seconds, [Health(requests=MILLION)]),
        RunEnded(seconds),
    ]
    (run / "stages.jsonl").write_bytes(encode(events))
    usage = measure([LOADTEST, "report", run], folder)
    summary = msgspec.json.decode((run / "summary.json").read_bytes())
    assert summary["stages"][0]["requests"]["ok"] == MILLION
    target("time to report on a million requests", usage.seconds, 30, " s")
    target("peak memory", usage.rss_mb.max(), 1000, " MB")


if __name__ == "__main__":
    for case in (long, trace, report):
        if case.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as name:
                case(Path(name))
    sys.exit(bool(MISSED))
