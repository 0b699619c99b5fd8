"""The error of `loadtest predict` on each pair of lengths in a table, when fitted to the others.

    python benchmarks/predict_table.py sweeps.csv

The table has the columns that docs/predict.md lists. Every row counts, the flat-out ones too.
"""

import csv
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from predict_rig import FIGURES, loadtest
from rig import MISSED, target


def errors_of_pair(pair, rows, folder):
    own = [row for row in rows if (row["input_length"], row["output_length"]) == pair]
    with (table := folder / "others.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row for row in rows if row not in own)
    asked = f"predict {table} --input-tokens {pair[0]} --output-tokens {pair[1]}"
    for load in ("rate", "concurrency"):
        if not (measured := [row for row in own if row[load]]):
            continue
        flags = f"--{load} {','.join(row[load] for row in measured)} --idle-timeout 10m"
        flags += f" --arrivals {measured[0]['arrivals'] or 'poisson'}"
        stages = loadtest(f"{asked} {flags}", folder / load)["stages"]
        for row, stage in zip(measured, stages, strict=True):
            for name, p in FIGURES:
                predicted = (stage[f"{name}_ms"] or {}).get(p, np.inf)
                yield f"{name} {p}", abs(predicted / float(row[f"{name}_ms_{p}"]) - 1)


def main(path):
    with Path(path).open(newline="") as file:
        rows = list(csv.DictReader(file))
    errors = defaultdict(list)
    for pair in dict.fromkeys((row["input_length"], row["output_length"]) for row in rows):
        own = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            for name, error in errors_of_pair(pair, rows, Path(folder)):
                own[name].append(error)
                errors[name].append(error)
        medians = "  ".join(f"{name} {np.median(each):5.1%}" for name, each in own.items())
        print(f"{pair[0]:>10} in {pair[1]:>10} out  {medians}", flush=True)
    for name, each in errors.items():
        ninth = np.quantile(each, 0.9, method="nearest")
        target(f"{name} (nine in ten within {ninth:.0%}), median", 100 * np.median(each), 7, "%")
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
