"""`loadtest predict` from one short run of a simulator whose costs it is not told, and its speed.

    python benchmarks/predict_simulator.py FOLDER [SEED]

SEED draws the costs. Each load is predicted, and then measured on the same arrivals. Runs already
in FOLDER are used again.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from predict_rig import FITTED, compare, figures, loadtest, serving, simulator
from rig import MISSED, target

# The two runs draw different lengths, so a p95 needs some hundreds of requests to be comparable.
WINDOW = "--warmup-time 6s --stage-time 150s --seed 1"
UNSEEN = {
    "long prompts": f"--rate 3 --input-tokens 2000-3000 --output-tokens 16-64 {WINDOW}",
    "many short": f"--rate 9 --input-tokens 64-256 --output-tokens 32-128 {WINDOW}",
}
SEARCH = (
    "--find-capacity --slo 'ttft_p95<400ms,tpot_p95<40ms' --input-tokens 256-768 "
    "--output-tokens 32-96 --seed 2"
)


def unknown_costs(seed):
    rng = random.Random(seed)
    spans = {
        "step-ms": (6, 14),
        "prefill-ms-per-token": (0.02, 0.05),
        "decode-ms-per-sequence": (0.1, 0.4),
        "context-ms-per-1k-tokens": (0.05, 0.3),
        "attention-ms-per-million": (2, 10),
        "overhead-ms": (3, 20),
    }
    costs = " ".join(f"--{name} {rng.uniform(*span):.3g}" for name, span in spans.items())
    return f"{costs} --max-sequences {rng.choice([24, 32, 48])}"


def main(folder, seed="1"):
    folder, costs = Path(folder), unknown_costs(seed)
    folder.mkdir(exist_ok=True)
    print(costs)
    loads = {"fitted": FITTED, **UNSEEN, "search": SEARCH}
    with serving(simulator(costs), folder / "server.log") as url:
        real = {n: loadtest(f"run chat --host {url} {f}", folder / n) for n, f in loads.items()}

    def predicted(flags):
        with tempfile.TemporaryDirectory() as scratch:
            began = time.monotonic()
            summary = loadtest(f"predict {folder / 'fitted'} {flags}", Path(scratch))
        return summary, time.monotonic() - began

    errors = []
    for name, flags in UNSEEN.items():
        stages = predicted(flags)[0]["stages"], real[name]["stages"]
        errors += compare(f"{name}: {flags}", *(figures(each[0]) for each in stages))
    target("largest error", 100 * max(errors), 8, "%")
    search, search_s = predicted(SEARCH)
    found = [each["verdict"]["capacity_rps"] for each in (search, real["search"])]
    print("Capacity: {:.2f}/s predicted, {:.2f}/s measured".format(*found))
    target("error in capacity", 100 * abs(found[0] / found[1] - 1), 5, "%")
    target("a prediction", predicted("--rate 4,8,16 --input-tokens 512")[1], 10, " s")
    target("a predicted search", search_s, 30, " s")
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
