"""A whole run against a modelled server, from flags alone."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from loadtest.config.settings import parse_settings
from loadtest.tools.prediction.clock import Clock
from loadtest.tools.prediction.server import ServerModel
from loadtest.tools.prediction.traffic import Traffic, synthetic
from loadtest.tools.prediction.virtual import VirtualRun, describe, play
from loadtest.tools.prediction.workers import World
from loadtest.workload.patterns import PATTERNS
from loadtest.workload.replay import prepare_replay
from loadtest.workload.trace import read_trace


def run_virtual(
    server: ServerModel,
    flags: Mapping[str, object],
    *,
    seed: int = 0,
    pattern: str = "steady",
    traffic: Traffic | None = None,
    out: Path | None = None,
) -> VirtualRun:
    """`flags` are those of `loadtest run`, without dashes, as in {"rate": "2,4", "slo": "..."}.

    `turns` makes each visit a conversation, and `trace` makes it a replay. `out` is an empty folder
    to keep the records in.
    """
    texts = {name.replace("_", "-"): _as_text(value) for name, value in flags.items()}
    settings = parse_settings({"host": "modelled", **texts})
    replay = None
    if settings.trace:
        replay, _ = prepare_replay(
            read_trace(settings.trace), settings.speed_up, settings.stage_time, None
        )
    world = World(
        clock=Clock(),
        server=server,
        traffic=traffic or synthetic(settings),
        settings=settings,
        seed=seed,
        pattern=PATTERNS["replay" if replay else pattern],
        replay=replay,
    )
    with tempfile.TemporaryDirectory() as scratch:
        path = out or Path(scratch)
        run = describe(settings, path, seed, world.pattern)
        if not world.pattern.steady or "turns" in settings.flags:
            run.scenario = "conversation" if world.pattern.steady else world.pattern.name
        return play(world, run, path)


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
