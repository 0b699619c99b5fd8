"""Recorded traffic: each row of the trace leaves at its time, with its lengths.

locust -f scenarios/replay.py --trace requests.csv --speed-up 10
"""

from loadtest.swarm import LlmUser


class Replay(LlmUser):
    pattern = "replay"

    def visit(self) -> None:
        self.chat(self.prompt())
