"""The built-in tasks, and what a scenario with several tasks comes to."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec

from loadtest.config.measures import OF_STREAMS, Measure, of_kind
from loadtest.tasks import chat, embeddings, rerank, route, vision
from loadtest.tasks.task import Task

BUILT_IN = (chat.TASK, embeddings.TASK, rerank.TASK, vision.TASK, route.TASK)
# The fields of `Cost` in which built-in work is priced.
_PRICED_IN = {
    "input_tokens": "per_million_tokens",
    "output_tokens": "per_million_tokens",
    "images": "per_thousand_images",
}


def rank(name: str) -> int:
    """The lowest leads: its check is made, and its price quoted. A route checks nothing."""
    order = [task.name for task in BUILT_IN]
    return 2 * order.index(name) if name in order else 2 * order.index(route.TASK.name) - 1


def combined(tasks: Iterable[Task]) -> Task:
    """The leading task, widened to take the flags and have the measures of all."""
    each = sorted({task.name: task for task in tasks}.values(), key=lambda task: rank(task.name))
    measures = {name: m for task in each for name, m in task.measures.items()}
    for name, measure in measures.items():
        if name in OF_STREAMS or not measure.built_in:  # any class may also send to a route
            givers = dict.fromkeys(t.name for t in (*each, route.TASK) if name in t.measures)
            measures[name] = msgspec.structs.replace(measure, tasks=tuple(givers))
    first = each[0]
    return replace(
        first,
        name="+".join(task.name for task in each),
        flags=first.flags.union(*(task.flags for task in each)),
        latencies=of_kind(measures.values(), "latency"),
        work=sorted(of_kind(measures.values(), "work"), key=lambda m: m.name in first.measures),
        quality=of_kind(measures.values(), "quality"),
        unit_cost=first.unit_cost or unit_cost_of(list(first.measures.values())),
    )


def unit_cost_of(measures: Sequence[Measure]) -> str:
    work = [measure.name for measure in of_kind(measures, "work")]
    return _PRICED_IN.get(work[-1], work[-1]) if work else "per_thousand_requests"
