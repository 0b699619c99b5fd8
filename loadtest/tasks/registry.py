"""Finds a task by the name that a run folder keeps, and joins the tasks of a mixed scenario."""

import functools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import import_module
from importlib.metadata import entry_points
from typing import NoReturn

from loadtest.tasks.task import LATENCIES, Job, Task

ENTRY_POINT = "loadtest.tasks"
# Each one's module. In a mixed scenario the first leads: its check is made, and its price quoted.
_BUILT_IN = {
    "llm": "chat",
    "embeddings": "embeddings",
    "rerank": "rerank",
    "vision": "vision",
    "route": "route",
}


def built_in() -> list[Task]:
    return [import_module(f"loadtest.tasks.{module}").TASK for module in _BUILT_IN.values()]


@functools.cache
def find(kind: str) -> Task:
    """A run of a plug-in that is not installed here still opens, with plain figures."""
    return combined(map(_named, kind.split("+")))


def combined(tasks: Iterable[Task]) -> Task:
    """The leading task, widened to take the flags and show the figures of all."""
    order = [*_BUILT_IN][:-1]  # then plug-ins, and last the plain route, which checks nothing

    def rank(task: Task) -> int:
        return order.index(task.name) if task.name in order else len(order) + (task.name == "route")

    each = sorted({task.name: task for task in tasks}.values(), key=rank)
    first = each[0]
    others_work = dict.fromkeys(w for task in each for w in task.work if w not in first.work)
    return replace(
        first,
        name="+".join(task.name for task in each),
        flags=first.flags.union(*(task.flags for task in each)),
        latencies=tuple(n for n in LATENCIES if any(n in task.latencies for task in each)),
        work=(*others_work, *first.work),
    )


def _named(name: str) -> Task:
    known = built_in() if name in _BUILT_IN else _plug_ins()
    unknown = Task(name=name, calls=_cannot_send, latencies=LATENCIES)
    return next((task for task in known if task.name == name), unknown)


def _plug_ins() -> Iterator[Task]:
    for entry in entry_points(group=ENTRY_POINT):
        try:
            if not isinstance(task := entry.load(), Task):
                raise TypeError(f"{entry.value} is not a loadtest.tasks.Task")
        except (Exception, SystemExit) as error:  # one plug-in's fault must not hide the others
            logging.getLogger(__name__).warning(
                "The plug-in %r did not load: %r", entry.name, error
            )
        else:
            yield task


def _cannot_send(job: Job) -> NoReturn:
    raise LookupError("this task's plug-in is not installed")
