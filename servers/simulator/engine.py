"""Continuous batching as arithmetic. It knows no clock, socket or text."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from servers.simulator.cache import BLOCK_TOKENS, Cache, Lease, blocks_for


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The costs and limits of the simulated hardware."""

    step_ms: float = 7.8
    prefill_ms_per_token: float = 0.05
    decode_ms_per_sequence: float = 0.2
    max_sequences: int = 32
    max_batch_tokens: int = 2048
    kv_cache_tokens: int = 262144


@dataclass(eq=False)
class Request:
    """Its input and output together must fit the KV cache. No `block_keys`, no prefix caching."""

    input_tokens: int
    output_tokens: int
    block_keys: Sequence[int] = ()
    generated: int = 0
    computed: int = 0
    cached_tokens: int | None = None  # Set when it is first admitted.

    @property
    def length(self) -> int:
        return self.input_tokens + self.generated

    @property
    def finished(self) -> bool:
        return self.generated == self.output_tokens


@dataclass
class Step:
    """One pass of the model: how long it takes, and the tokens it computes for each request."""

    ms: float
    work: dict[Request, int] = field(default_factory=dict)
    first_admitted: list[Request] = field(default_factory=list)
    preemptions: int = 0


class Engine:
    """Call `plan`, let the step's time pass, then call `finish`."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.cache = Cache(blocks_for(machine.kv_cache_tokens))
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Lease] = {}  # Oldest first.

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.cache.release(self.running.pop(request))
        elif request in self.waiting:
            self.waiting.remove(request)

    def plan(self) -> Step | None:
        """The next step, or None when there is nothing to do."""
        step = Step(self._machine.step_ms)
        budget = self._machine.max_batch_tokens
        for request in list(self.running):
            if budget and self._make_room(request, step):
                budget -= self._schedule(request, budget, step)
        while budget and not step.preemptions and (admitted := self._admit(step)):
            budget -= self._schedule(admitted, budget, step)
        return step if step.work else None

    def finish(self, step: Step) -> list[Request]:
        """Applies the step, and returns the requests that gained a token."""
        gained = []
        for request, tokens in step.work.items():
            if request not in self.running:  # Removed while the step ran.
                continue
            request.computed += tokens
            self.cache.publish(self.running[request], request.block_keys, request.computed)
            if request.computed == request.length:
                request.generated += 1
                gained.append(request)
                if request.finished:
                    self.remove(request)
        return gained

    def _make_room(self, request: Request, step: Step) -> bool:
        """Preempts the newest requests until this one fits. False if it had to go itself."""
        while request in self.running:
            if self.cache.grow(self.running[request], request.length):
                return True
            newest, lease = self.running.popitem()
            self.cache.release(lease)
            self.waiting.appendleft(newest)
            step.preemptions += 1
        return False

    def _admit(self, step: Step) -> Request | None:
        if not self.waiting or len(self.running) >= self._machine.max_sequences:
            return None
        request = self.waiting[0]
        lease = self.cache.lease(request.block_keys, request.length)
        if lease is None:
            return None
        self.running[self.waiting.popleft()] = lease
        request.computed = len(lease.shared) * BLOCK_TOKENS
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            step.first_admitted.append(request)
        return request

    def _schedule(self, request: Request, budget: int, step: Step) -> int:
        remaining = request.length - request.computed
        tokens = step.work[request] = min(remaining, budget)
        if request.generated and remaining == 1:
            step.ms += self._machine.decode_ms_per_sequence
        else:
            step.ms += self._machine.prefill_ms_per_token * tokens
        return tokens
