"""Four million short prompts: how soon the first is sent, and in how much memory.

    python benchmarks/dataset.py [prompts] [messages] [csv]

Exits 1 on a missed target.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from rig import LOADTEST, MISSED, measure, reference, target

from loadtest.workload.words import WORDS

ROWS = 4_000_000
ANSWER_TOKENS = 7  # tells the dataset's requests from the set-up check's
LAYOUTS = {
    "prompts": ("rows.jsonl", "", '{"prompt": "%s"}\n'),
    "messages": ("rows.jsonl", "", '{"messages": [{"role": "user", "content": "%s"}]}\n'),
    "csv": ("rows.csv", "prompt,label\n", "%s,English\n"),
}


def bare_read_s(file):
    """Python's own time for the least that any reader must do, as a measure of the machine."""
    began = time.perf_counter()
    with file.open() as lines:
        for line in lines:
            json.dumps(line)
    return time.perf_counter() - began


def run(layout, folder):
    name, header, row = LAYOUTS[layout]
    rng = random.Random(0)
    with (folder / name).open("w") as file:
        file.write(header)
        file.writelines(row % f"{n}. {' '.join(rng.choices(WORDS, k=10))}?" for n in range(ROWS))
    with reference(folder) as server:
        flags = f"--dataset {name} --output-tokens {ANSWER_TOKENS} -u 4 --stage-time 2s"
        usage = measure([LOADTEST, "run", "chat", "--host", server.url, *flags.split()], folder)
    rows = server.truth()
    first_s = rows["arrived_s"][rows["output_tokens"] == ANSWER_TOKENS][0] - usage.began
    megabytes = (folder / name).stat().st_size / 1e6
    ratio = first_s / bare_read_s(folder / name)
    print(f"{layout}: {megabytes:.0f} MB; the start takes {ratio:.1f} times a bare pass over it")
    target("time to the first row", first_s, 20, " s")
    target("peak memory", usage.rss_mb.max(), 500, " MB")


if __name__ == "__main__":
    for layout in sys.argv[1:] or LAYOUTS:
        with tempfile.TemporaryDirectory() as name:
            run(layout, Path(name))
    sys.exit(bool(MISSED))
