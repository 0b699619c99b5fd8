"""How near the best of a whole grid `loadtest tune` comes, beside Optuna's sampler.

    python benchmarks/tune.py [SEEDS [SPACE ...]]

Each setting makes a queue whose true capacity is known, and the real tune runs on those in virtual
time. Optuna (pip install optuna) replaces only the choice of the next trial, so it has the same
trials, sign-offs and number of launches. Exits 1 on a missed target.
"""

import functools
import importlib.util
import itertools
import math
import sys

from rig import MISSED, ROOT, target

sys.path.append(str(ROOT))
from loadtest.tools.tuning.surrogate import most_promising
from tests.prediction.models import Slots
from tests.queue_model import Queue
from tests.tuning.models import virtual_tune

LIMIT_S = 0.5


def llm(settings):
    """More sequences fill the cache and slow each step. More GPUs help, but cost as many more."""
    sequences = int(settings.get("max-num-seqs", 4))
    tokens = int(settings.get("max-num-batched-tokens", 512))
    gpus = int(settings.get("tensor-parallel-size", 1))
    room = 44 * gpus - 30 - tokens / 1024  # sequences, once weights and activations are in
    slots = min(sequences, math.floor(room))
    step = (0.6 + 0.012 * sequences + 200 / tokens + tokens / 30_000) / gpus**0.4
    return Queue(slots, step), gpus


def vision(settings):
    """Threads contend beyond a point, large batches wait to fill, and one mode exhausts memory."""
    batch, threads = int(settings.get("max-batch", 1)), int(settings.get("threads", 1))
    mode = settings.get("mode", "plain")
    if mode == "graph" and batch >= 16:
        return None, 1
    speed = {"plain": 1, "fused": 1.25, "graph": 1.4}[mode] * threads / (1 + (threads / 5) ** 2)
    return Queue(batch, (0.5 + 0.1 * batch + 0.012 * batch**2) / speed), 1


def ridge(settings):
    """Two settings that must rise together, as slots and their context do."""
    slots, context = int(settings.get("parallel", 2)), int(settings.get("ctx-size", 2))
    mismatch = math.log2(context / slots) ** 2
    return Queue(slots, 0.3 * (1 + slots / 12 + (slots / 14) ** 2) * (1 + 0.2 * mismatch)), 1


SPACES = {
    llm: {
        "max-num-seqs": (8, 16, 32, 64),
        "max-num-batched-tokens": (512, 2048, 8192, 16384),
        "tensor-parallel-size": (1, 2, 4),
    },
    vision: {
        "max-batch": (1, 2, 4, 8, 16, 32),
        "threads": (1, 2, 4, 8),
        "mode": ("plain", "fused", "graph"),
    },
    ridge: {"parallel": (2, 3, 4, 6, 12, 24, 48, 96), "ctx-size": (2, 3, 4, 6, 12, 24, 48, 96)},
}


@functools.cache
def true_capacity(queue):
    return queue.true_capacity(LIMIT_S, count=50_000)


def worth(model, settings):
    """True capacity for its price."""
    queue, gpus = model(settings)
    return true_capacity(queue) / gpus if queue else 0


def best_worth(model, grid):
    """Capacity is under the flat-out rate, so most of the grid needs no simulation."""

    def bound(settings):
        queue, gpus = model(settings)
        return queue.flat_out / gpus if queue else 0

    best = 0
    for settings in sorted(grid, key=bound, reverse=True):
        best = max(best, worth(model, settings) if bound(settings) > best else 0)
    return best


def optuna_pick(seed):
    """TPE, after three random trials: its default of ten would use up the whole budget."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=3, multivariate=True)
    study, asked = optuna.create_study(sampler=sampler), {}

    def pick(places, costs):
        numbers = {place: number for number, place in places.items()}
        axes = [sorted(set(values)) for values in zip(*numbers, strict=True)]

        def suggest(trial, name, values):
            if isinstance(values[0], str):
                return trial.suggest_categorical(name, values)
            return values[trial.suggest_int(name, 0, len(values) - 1)]

        for number in list(asked):
            study.tell(asked.pop(number), math.log(min(costs[number], 1e6)))
        for _ in range(200):  # a repeat is answered from memory, and costs no launch
            trial = study.ask()
            number = numbers[tuple(suggest(trial, str(n), axis) for n, axis in enumerate(axes))]
            if number not in costs:
                asked[number] = trial
                return number
            study.tell(trial, math.log(min(costs[number], 1e6)))
        return min(places.keys() - costs.keys())

    return pick


def main(seeds, names):
    pickers = {"tune": lambda seed: most_promising}
    if importlib.util.find_spec("optuna"):
        pickers["Optuna"] = optuna_pick
    print("| space | settings | sampler | within 5% | and in a quarter | worst | most launches |")
    missed = {}
    for model, axes in SPACES.items():
        if names and model.__name__ not in names:
            continue
        grid = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
        vary = [f"{name}={','.join(map(str, values))}" for name, values in axes.items()]
        best = best_worth(model, grid)

        def server(settings, seed, model=model):
            queue, _ = model(settings)
            return Slots(queue.slots, queue.hold_s, seed=seed) if queue else "broke"

        for name, picker in pickers.items():
            tunes = [virtual_tune(server, vary, s, pick=picker(s))[0] for s in range(seeds)]
            shares = [worth(model, t.best.settings) / best if t.best else 0 for t in tunes]
            launches = [tune.launches for tune in tunes]
            near = [n for share, n in zip(shares, launches, strict=True) if share >= 0.95]
            met = sum(count <= len(grid) / 4 for count in near)
            row = model.__name__, len(grid), name, f"{len(near)} of {seeds}", met
            print("|", *(f"{cell} |" for cell in (*row, f"{min(shares):.2f}", max(launches))))
            if name == "tune":
                missed[model.__name__] = 100 * (seeds - met) / seeds
    for name, share in missed.items():
        target(f"{name}: seeds that missed", share, 10, "%")
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 10, sys.argv[2:]))
