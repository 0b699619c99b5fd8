"""A whole run against a modelled server, through the real stage loop, plan and analysis."""

import random
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from loadtest.config.options import DEFAULTS
from loadtest.config.settings import Settings
from loadtest.engine.planning.plan import Plan
from loadtest.engine.stages import StageLoop
from loadtest.figures.schema import Summary
from loadtest.runs import folder
from loadtest.runs.records import FORMAT, Run, Server, Stage
from loadtest.tasks import chat
from loadtest.tools.prediction.workers import VirtualWatch, VirtualWorkers, World
from loadtest.verdict.summary import conclude
from loadtest.workload.patterns import Pattern

# Enough visits to meet the longer ones of a spread of lengths.
_TRIAL_VISITS = 5
_MODELLED = Server(adapter="simulator", model="modelled", simulated=True)


@dataclass(frozen=True)
class VirtualRun:
    summary: Summary
    seconds: float  # that it would have taken in real time


def describe(settings: Settings, path: Path, seed: int, pattern: Pattern) -> Run:
    return Run(
        format=FORMAT,
        name=path.name,
        started_at=datetime.now().astimezone().isoformat(timespec="seconds"),
        scenario="chat",
        kind=chat.TASK.name,
        measures=list(chat.TASK.measures.values()),
        unit_cost="per_million_tokens",
        pattern=pattern.name,
        flags=dict(settings.flags),
        resolved={**DEFAULTS, **settings.flags},
        seed=seed,
        command="",
        server=_MODELLED,
        versions={},
        hardware={},
    )


def play(world: World, run: Run, path: Path) -> VirtualRun:
    """Applies the load, and writes the records into `path`."""
    plan = plan_for(world)
    run.visit_s = plan.visit_s
    folder.write_json(path / folder.RUN, run)
    with closing(folder.Appender(path)) as appender:
        workers = VirtualWorkers(world, plan.visit_s)
        loop = StageLoop(run, plan, appender, workers, VirtualWatch(world))
        began_s, problem = workers.now(), loop.run()
    summary = conclude(run, world.settings, loop.stages, [], problem)
    return VirtualRun(summary, workers.now() - began_s)


def _try_visits(world: World) -> tuple[float, float]:
    """A request's mean time and the longest visit's, on the idle server."""
    rng, stage = random.Random(world.seed), Stage(seconds=1, warmup_s=0)
    row = next(world.replay.share(0, 1)) if world.replay else None
    requests_s, visits_s = [], []
    for _ in range(_TRIAL_VISITS):
        turns = world.traffic(stage, rng, row)
        # Without their keys, so that the load finds nothing of theirs in the cache.
        times_s = [world.time_alone(replace(turn, block_keys=())) or 0 for turn in turns]
        requests_s += times_s
        visits_s.append(sum(times_s) + sum(turn.think_s for turn in turns))
    return max(sum(requests_s) / len(requests_s), 0.001), max(visits_s)


def plan_for(world: World) -> Plan:
    (request_s, visit_s), replay = _try_visits(world), world.replay
    return Plan(
        # With an address, since a bundled server's stages are shorter than a real one's.
        settings=world.settings.changed({"host": "modelled"}),
        pattern=world.pattern,
        synthetic=world.formula and not replay,
        generates=world.formula and world.streams and not replay,
        request_s=request_s,
        visit_s=max(visit_s, request_s),
        replay=replay,
    )
