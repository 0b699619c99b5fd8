"""Predicted beside measured on a real server, for workloads that the fit did not see.

    python benchmarks/predict_real.py FOLDER [URL]

URL is of a running server. The loads suit a small model on a CPU. Each workload is measured before
and after the run that is fitted, and the two show how well a measurement repeats. Runs already in
FOLDER are used again.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from predict_rig import figures, loadtest
from rig import MISSED, target

FITTED = "--concurrency 1,2,4,8 --input-tokens 48-192 --output-tokens 8-32 --stage-time 20s"
UNSEEN = {
    "longer prompts": "--concurrency 3 --input-tokens 240-272 --output-tokens 12-20",
    "longer answers": "--rate 0.2 --arrivals constant --input-tokens 64 --output-tokens 40",
}
WINDOW = "--warmup-time 3s --stage-time 20s"


def measure(folder, url):
    for turn in ("before", "after"):
        for name, flags in UNSEEN.items():
            loadtest(f"run chat --host {url} {flags} {WINDOW}", folder / f"{name} {turn}")
        loadtest(f"run chat --host {url} {FITTED} --warmup-time 1s", folder / "fitted")


def main(folder, url=None):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    if url:
        measure(folder, url)
    errors, repeats = [], []
    for name, flags in UNSEEN.items():
        with tempfile.TemporaryDirectory() as scratch:
            asked = f"predict '{folder / 'fitted'}' {flags} --warmup-time 3s --stage-time 2m"
            predicted = figures(loadtest(asked, Path(scratch))["stages"][0])
        before, after = (
            figures(loadtest("", folder / f"{name} {turn}")["stages"][0])
            for turn in ("before", "after")
        )
        print(f"{name}: {flags}\n{'ms':10}{'predicted':>10}{'before':>10}{'after':>10}{'error':>8}")
        for figure, value in predicted.items():
            measured = (before[figure] + after[figure]) / 2
            errors.append(abs(value / measured - 1))
            repeats.append(abs(before[figure] - after[figure]) / measured)
            print(
                f"{figure:10}{value:10.0f}{before[figure]:10.0f}{after[figure]:10.0f}"
                f"{value / measured - 1:+8.0%}"
            )
    print(
        f"Two measurements differ by {statistics.median(repeats):.0%}, at most {max(repeats):.0%}"
    )
    print(f"The largest error is {max(errors):.0%}")
    target("median error", 100 * statistics.median(errors), 15, "%")
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
