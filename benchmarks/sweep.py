"""A sweep of the reference server, whose ceiling is known: how near, and how soon?

    python benchmarks/sweep.py

It takes under two minutes, in real time. Exits 1 on a missed target.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rig import LOADTEST, MISSED, reference, target

SLOTS, TTFT_MS, ITL_MS, TOKENS = 16, 100, 20, 20
CEILING_RPS = 1000 * SLOTS / (TTFT_MS + (TOKENS - 1) * ITL_MS)


def main(folder):
    with reference(folder, ttft_ms=TTFT_MS, itl_ms=ITL_MS, slots=SLOTS) as server:
        began = time.monotonic()
        flags = f"--host {server.url} --output-tokens {TOKENS} --sweep --out run"
        subprocess.run([LOADTEST, "run", "chat", *flags.split()], cwd=folder, check=False)
        seconds = time.monotonic() - began
    found = json.loads((folder / "run/summary.json").read_text())["sweep"]["max_rps"]
    print(f"The ceiling is {CEILING_RPS:.2f} requests/s, and the sweep found {found:.2f}")
    target("error of the ceiling", 100 * abs(found / CEILING_RPS - 1), 5, "%")
    target("time", seconds, 120, " s")
    return bool(MISSED)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
