"""Getting real workers ready for a run: what they are told, and what they answer."""

from typing import Protocol

import msgspec

from loadtest.config.measures import Measure
from loadtest.engine.workers import Workers
from loadtest.runs.records import Request
from loadtest.tasks.task import Checked, Inputs
from servers.protocols.http import Response


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """One that has been checked."""

    task: str  # that checked it
    protocol: str | None
    launched_url: str | None
    keep_alive: bool
    # The leading target's are the briefing's own.
    checked: Checked | None
    inputs: Inputs | None


class Briefing(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    """All that a worker needs for a run, but for keys, which never cross the channel."""

    flags: dict[str, str]  # as they may be recorded
    # The flags that those do not hold whole. On the channel their texts are blank, and a worker
    # takes them from its own command line.
    withheld: dict[str, str]
    own_flags: dict[str, dict[str, str]]  # as in `Scenario`
    homes: dict[str, dict[str, str]]  # the same
    kind: str
    measures: list[Measure]
    pattern: str
    seed: int
    nonce: int  # never the same twice, not even with --seed or on resuming
    given: list[str]  # as in `Scenario`
    only_chats: bool  # the same
    inputs: Inputs
    checked: Checked
    targets: dict[str, Target]
    lead: str
    several: bool  # whether records name their target
    rows_used: int = 0  # of the dataset, before this briefing
    worker: int = 0
    workers: int = 1


class Attempt(msgspec.Struct, frozen=True):
    """What a message needs to know of a request, beyond its record."""

    path: str
    location: str | None = None  # where a redirect points
    retry_after: str | None = None

    @classmethod
    def of(cls, path: str, reply: Response) -> "Attempt":
        return cls(path, reply.headers.get("location"), reply.headers.get("retry-after"))


class TrialVisits(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    """One visit of each class, made on the idle server with its thinking counted and not waited."""

    requests: list[Request] = []
    attempts: list[Attempt] = []  # one for each request
    visit_s: float = 0  # the longest
    closing: list[str] = []  # the targets whose connections do not last
    wanted: tuple[str, str] | None = None  # a target and a task to check, which ended the visit
    rows_used: int = 0  # as in a `Batch`
    problem: str | None = None


class RealWorkers(Workers, Protocol):
    rows_used: int  # of the dataset, by all of them so far

    def brief(self, briefing: Briefing) -> None:
        """Returns once each is ready, or raises SetupError."""

    def try_visits(self) -> TrialVisits: ...

    def expect_visits_of(self, seconds: float) -> None:
        """A visit's time on the idle server, by which users are staggered."""

    def grow(self, count: int) -> None:
        """Between stages, start more workers on this machine, and brief them all anew."""

    def dismiss(self) -> None: ...
