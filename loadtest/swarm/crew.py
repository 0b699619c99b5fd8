"""The master's view of its workers. A single process is a crew of one."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from locust.runners import STATE_MISSING, MasterRunner, Runner

from loadtest.swarm.messages import ORDER, Batch, Order, Ready, Report, pack, unpack_report
from loadtest.swarm.worker import Worker

# A worker reports ten times a second during a stage.
_SILENCE_S = 10.0


@dataclass
class Member:
    name: str
    heard_at: float
    ready: Ready | None = None
    batch: Batch | None = None  # its latest in this stage


class Crew:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._local = None
        if not isinstance(runner, MasterRunner):
            self._local = Worker(runner.environment, lambda report: self._heard("local", report))
        self.members: dict[str, Member] = {}
        self.on_batch: Callable[[Batch], None] = lambda batch: None

    @property
    def local(self) -> bool:
        return self._local is not None

    def enlist(self) -> None:
        """The workers connected now. One that joins later waits for the next run."""
        names = ["local"] if self._local else sorted(self._connected())
        self.members = {name: Member(name, time.monotonic()) for name in names}

    def tell(self, order: Order, name: str | None = None) -> None:
        if self._local:
            self._local.order(order)
            return
        data = pack(order)
        for member in [name] if name else self.members:
            self._runner.send_message(ORDER, data, member)

    def forget_batches(self) -> None:
        for member in self.members.values():
            member.batch, member.heard_at = None, time.monotonic()

    def batches(self) -> list[Batch]:
        return [member.batch for member in self.members.values() if member.batch]

    def lost(self, reporting: bool) -> list[Member]:
        """Those that are gone, or that have fallen silent while they should be `reporting`."""
        if self._local:
            return []
        connected, silent = self._connected(), time.monotonic() - _SILENCE_S
        return [
            member
            for member in self.members.values()
            if member.name not in connected
            or (
                reporting
                and member.heard_at < silent
                and not (member.batch and member.batch.health)
            )
        ]

    def receive(self, name: str, data: bytes) -> None:
        self._heard(name, unpack_report(data))

    def _heard(self, name: str, report: Report) -> None:
        if member := self.members.get(name):
            member.heard_at = time.monotonic()
            if isinstance(report, Ready):
                member.ready = report
            else:
                member.batch = report
                self.on_batch(report)

    def _connected(self) -> set[str]:
        assert isinstance(self._runner, MasterRunner)
        # Locust calls a worker missing after 3 s, which a busy one can exceed and come back from.
        return {
            node.id
            for node in self._runner.clients.values()
            if node.state != STATE_MISSING or node.heartbeat > -5
        }
