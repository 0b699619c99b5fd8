"""All that the stage loop knows of those who send the load, and of the server they send it to.

There are two kinds of `Workers`: Locust's, in real time, and simulated ones, in virtual time. Time
is theirs: the loop reads it by `now` and lets it pass by `wait`, and never looks at a clock.

One stage, as the loop sees it:

    begin(stage)      the warm-up starts, then the window, and the load stays on after it
    wait(...)         again and again, until every worker's batch says `window_done`
    drain(seconds)    nothing more is sent
    wait(...)         until every worker's batch has its `health`, which is its last
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from loadtest.runs.records import Health, Stage
from loadtest.runs.sample import Sample


class Batch(msgspec.Struct, tag=True, kw_only=True):
    """One worker's records since its last batch, and how it is doing."""

    stage: int
    worker: int = 0
    lines: bytes = b""  # as they go into requests.jsonl
    visit_lines: bytes = b""  # and into visits.jsonl
    in_flight: int = 0
    users: int = 0
    started: int = 0
    rows_used: int = 0  # of the dataset, if every worker has dealt as many as this one
    answering: list[str | None] = []  # each `host` that gave a token or a good reply since then
    window_done: bool = False  # whether every request that started in or before the window ended
    cpu_share: float = 0
    loop_lag_ms: float = 0
    problem: str | None = None
    health: Health | None = None  # only in a stage's last batch


class Workers(Protocol):
    @property
    def count(self) -> int: ...

    def now(self) -> float:
        """Seconds, from any start."""

    def begin(self, stage: Stage) -> None: ...

    def drain(self, seconds: float) -> None:
        """Send nothing more, and cancel what is still in flight after `seconds`."""

    def wait(self, seconds: float) -> Sequence[Batch]:
        """Let about this long pass, and give the batches that came. Virtual time may leap on."""

    def lost(self) -> str | None:
        """The name of a worker that is gone, if one is."""


class ServerWatch(Protocol):
    """The server's health while load runs. Its times are on the workers' clock."""

    def answered(self, targets: Sequence[str | None]) -> None:
        """A worker has just had a good answer from these."""

    def lost(self) -> str | None:
        """Why the server counts as gone, if it does."""

    def samples(self) -> Sequence[Sample]:
        """The looks taken since the last call."""

    def wait_until_idle(self, pause: Callable[[], None]) -> str | None:
        """Wait out the work that a stage left behind, by calls of `pause`. Says why not, if not."""

    def last_look(self) -> None:
        """Wait for a sample taken after the load, so that the folder has the server's totals."""
