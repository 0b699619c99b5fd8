"""How often the verdict is wrong: python -m benchmarks.verdict [SEEDS]. In virtual time."""

import sys
import tempfile
from pathlib import Path

from tests.verdict.servers import FAULTS, PATTERNS, sign_off, wrongly_passes


def main(seeds: int) -> None:
    print(f"Runs that passed, of {seeds}. Only the healthy should.\n")
    print("| pattern | healthy |", " | ".join(FAULTS), "|\n|---|" + "--:|" * (1 + len(FAULTS)))
    with tempfile.TemporaryDirectory() as folder:
        for pattern in PATTERNS:
            counts = []
            for fault in (None, *FAULTS):
                runs = (sign_off(pattern, fault, seed, Path(folder)) for seed in range(seeds))
                counts.append(sum(wrongly_passes(pattern, fault, *run) for run in runs))
            print(f"| {pattern} |", " | ".join(map(str, counts)), "|", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)
