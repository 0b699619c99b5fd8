"""Servers with known behaviour, for runs in virtual time."""

import random
from collections import deque

from loadtest.tools.prediction.server import ServerModel


class Slots(ServerModel):
    """Requests wait for one of `slots`, then hold it for `hold_s`, the first `ttft_s` in silence.

    `variation` is the hold's deviation over its mean: 1 is exponential. With `most_waiting`,
    a request that finds the queue that long gets a 429. Override `timing` for other faults.
    """

    def __init__(self, slots, hold_s, ttft_s=0.1, variation=0, most_waiting=None, seed=0):
        self.slots, self.hold_s, self.ttft_s = slots, hold_s, ttft_s
        self.variation, self.most_waiting = variation, most_waiting
        self.rng = random.Random(seed)
        self._waiting, self._running = deque(), set()

    def timing(self, call):
        """For a call that has just got its slot: seconds to the first token, to the last, and how
        many tokens. `call.clock.now` is the time."""
        hold_s = self.hold_s
        if self.variation:
            hold_s *= self.rng.gammavariate(self.variation**-2, self.variation**2)
        return self.ttft_s, hold_s, call.output_tokens

    def serve(self, call):
        if len(self._running) < self.slots:
            self._start(call)
        elif self.most_waiting is not None and len(self._waiting) >= self.most_waiting:
            call.fail(call.sent_s + 0.001)
        else:
            self._waiting.append(call)

    def cancel(self, call):
        if call in self._running:
            self._free(call)
        elif call in self._waiting:
            self._waiting.remove(call)

    def _start(self, call):
        first_s, hold_s, tokens = self.timing(call)
        gap_us = round(max(hold_s - first_s, 0) * 1e6 / max(tokens - 1, 1))
        self._running.add(call)
        call.answer(call.clock.now + first_s, [gap_us] * (tokens - 1))
        call.clock.at(call.clock.now + hold_s, self._free, call)

    def _free(self, call):
        if call in self._running:
            self._running.remove(call)
            if self._waiting:
                self._start(self._waiting.popleft())
