"""How near the truth the capacity search ends, and how soon, on queues whose capacity is known.

    python benchmarks/search.py [SEEDS]

The real stage loop, plan and verdict run on each queue in virtual time. Exits 1 on a missed target.
"""

import sys

import numpy as np
from rig import MISSED, ROOT, target

sys.path.append(str(ROOT))
from tests.queue_model import Queue

LIMIT_S = 0.5
SLO = "ttft_p95<500ms,errors<1%"
# Each with its targets: the median share of the true capacity, and the median minutes.
CASES = [
    (Queue(slots=16, hold_s=0.48), 0.95, 6),
    (Queue(slots=4, hold_s=0.3), 0.95, 6),
    (Queue(slots=64, hold_s=2.6), 0.95, 6),
    (Queue(slots=8, hold_s=0.48, variation=1), 0.93, 10),
    (Queue(slots=1, hold_s=0.1), 0.93, 10),
]


def main(seeds):
    print("| slots × seconds | true capacity | found / true: min, p10, median, max | minutes |")
    too_high = unsigned = 0
    targets = []
    for queue, share, most_minutes in CASES:
        truth = queue.true_capacity(LIMIT_S)
        runs = [queue.run(seed, find_capacity=True, slo=SLO) for seed in range(seeds)]
        found = np.array([run.summary.verdict.capacity_rps or 0 for run in runs])
        unsigned += (found == 0).sum()
        too_high += sum(queue.true_ttft_s(rate) > 1.1 * LIMIT_S for rate in found[found > truth])
        shares = np.percentile(found, [0, 10, 50, 100]) / truth
        name = f"{queue.slots} × {queue.hold_s}" + ", exponential" * bool(queue.variation)
        minutes = np.median([run.seconds for run in runs]) / 60
        shown = ", ".join(f"{share:.3f}" for share in shares)
        print(f"| {name} | {truth:.3g} | {shown} | {minutes:.1f} |", flush=True)
        targets += [
            (f"{name}: under the truth by", 100 * (1 - shares[2]), round(100 * (1 - share)), "%"),
            (f"{name}: time", minutes, most_minutes, " min"),
        ]
    searches = seeds * len(CASES)
    print(f"{unsigned} of {searches} searches signed for nothing")
    target("signed for a load that misses by a tenth", 100 * too_high / searches, 5, "%")
    for each in targets:
        target(*each)
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 40))
