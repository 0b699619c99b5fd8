"""Carrying on a run that was cut short, in its own folder.

One verdict will cover both parts, so both must test the same thing: the flags, the files and the
server are checked against run.json before anything is added. The run's clock stands still during
the break. Finished stages are kept. The stage that was hit is set aside, and run again.
"""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from loadtest.analysis.summary import summarise
from loadtest.engine.stages import Earlier
from loadtest.runs import folder
from loadtest.runs.records import (
    Event,
    RowsReserved,
    Run,
    RunResumed,
    Server,
    StageBegan,
    StageEnded,
    StageSetAside,
)
from servers.errors import SetupError

_START_ANEW = "or start a new run."
# What a server says of itself. Its start-up times, and a launched one's port, may differ.
_SERVER_FACTS = (
    *("adapter", "model", "answers_as", "version"),
    *("provider", "precision", "context_tokens", "settings"),
)
_BROKEN_OFF = "The run was cut short in this stage, so it was run again."


@dataclass(frozen=True)
class Unfinished:
    """A run folder, as it stands before it is resumed."""

    path: Path
    run: Run
    events: list[Event]

    @classmethod
    def read(cls, path: Path) -> "Unfinished":
        reader = folder.Reader(path)
        return cls(path, reader.run(), reader.events())

    @property
    def rows_used(self) -> int:
        return next((e.rows for e in reversed(self.events) if isinstance(e, RowsReserved)), 0)

    @property
    def attempt(self) -> int:
        """Which try the coming one is, counting the first as 0."""
        return 1 + sum(isinstance(event, RunResumed) for event in self.events)

    def check_flags(self, flags: Mapping[str, str]) -> None:
        """`flags` are free of keys, as those of run.json are."""
        for name in _differing(self.run.flags, flags):
            raise SetupError(f"--{name} is not as the run had it. Leave it out, {_START_ANEW}")

    def check_files(self, digests: Mapping[str, str]) -> None:
        for name in _differing(self.run.digests, digests):
            what = "The scenario" if name == "scenario" else f"The file of --{name}"
            raise SetupError(f"{what} has changed since the run began. Put it back, {_START_ANEW}")

    def check_server(self, server: Server) -> None:
        before, now = ({n: getattr(s, n) for n in _SERVER_FACTS} for s in (self.run.server, server))
        for name in _differing(before, now):
            raise SetupError(
                f"This is not the server that the run began on: its {name.replace('_', ' ')} was "
                f"{before[name] or 'not stated'}, and is now {now[name] or 'not stated'}. Start "
                f"it as it was, {_START_ANEW}"
            )

    def carry_on(self, appender: folder.Appender) -> Earlier:
        """Marks the break in the folder, and gives what the stage loop starts from."""
        stages = summarise(self.path).stages
        began = [event.stage.index for event in self.events if isinstance(event, StageBegan)]
        aside = {event.index for event in self.events if isinstance(event, StageSetAside)}
        if began and began[-1] not in aside:
            last = next((stage for stage in stages if stage.index == began[-1]), None)
            ends = [e for e in self.events if isinstance(e, StageEnded) and e.index == began[-1]]
            # A stage can end on time although the server died in it.
            if not (last and ends) or ends[0].cut_short or last.requests.failed:
                appender.add(folder.EVENTS, StageSetAside(began[-1], _BROKEN_OFF))
                if last:
                    last.set_aside = _BROKEN_OFF
        times_s = [getattr(event, "at_s", 0) for event in self.events]
        times_s += [sample.at_s for sample in folder.Reader(self.path).samples()]
        times_s += [stage.window_start_s + stage.seconds for stage in stages]
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        appender.add(folder.EVENTS, RunResumed(elapsed_s := max(times_s, default=0), now))
        return Earlier(stages, max(began, default=-1) + 1, elapsed_s)


def resume_command(path: Path) -> str:
    """Flags that held keys are not in the folder, so they must be typed again."""
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    again = "".join(f" --{name} ..." for name in folder.Reader(path).run().withheld)
    return f"loadtest resume {shlex.quote(str(shown))}{again}"


def _differing(before: Mapping[str, object], now: Mapping[str, object]) -> Iterator[str]:
    return (name for name in {**before, **now} if before.get(name) != now.get(name))
