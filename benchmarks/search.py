"""How near the truth the capacity search ends, on simulated queues whose capacity is known.

    python benchmarks/search.py [SEEDS]

The real plan, analysis and verdict run on each queue, with no network. Exits 1 on a missed target.
"""

import sys

import numpy as np
from rig import MISSED, ROOT, target

sys.path.append(str(ROOT))
from tests.queue_model import Queue, run

CASES = [
    (Queue(slots=16, hold_s=0.48), 500),
    (Queue(slots=4, hold_s=0.3), 500),
    (Queue(slots=64, hold_s=2.6), 500),
    (Queue(slots=8, hold_s=0.48, variation=1), 500),
    (Queue(slots=1, hold_s=0.1), 500),
]


def main(seeds):
    print("| slots × seconds | true capacity | found / true: min, p10, median, max | minutes |")
    too_high = unsigned = 0
    for queue, limit_ms in CASES:
        truth, slo = queue.true_capacity(limit_ms / 1000), f"ttft_p95<{limit_ms}ms,errors<1%"
        runs = [run(queue, seed, find_capacity="true", slo=slo) for seed in range(seeds)]
        found = [verdict.capacity_rps for verdict, _, _ in runs if verdict.capacity_rps]
        unsigned += seeds - len(found)
        too_high += sum(
            rate > truth and queue.true_ttft_s(rate) > 1.1 * limit_ms / 1000 for rate in found
        )
        shares = ", ".join(f"{q:.2f}" for q in np.percentile(found, [0, 10, 50, 100]) / truth)
        name = f"{queue.slots} × {queue.hold_s}" + ", exponential" * bool(queue.variation)
        minutes = np.median([seconds for _, _, seconds in runs]) / 60
        print(f"| {name} | {truth:.3g} | {shares} | {minutes:.0f} |", flush=True)
    searches = seeds * len(CASES)
    print(f"{unsigned} of {searches} searches signed for nothing")
    target("signed for a load that misses by a tenth", 100 * too_high / searches, 5, "%")
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 40))
