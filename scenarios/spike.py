"""A base load, a burst, and the base load again: how long does the server take to recover?

    locust -f scenarios/spike.py --rate 2 --spike-rate 20 --spike-time 10s --stage-time 2m

Restart the server during the run to time that recovery too; --down-time must cover the restart.
"""

from loadtest.swarm import LlmUser


class Spike(LlmUser):
    pattern = "spike"
    defaults = {"rate": 2, "stage-time": "60s"}

    def visit(self) -> None:
        self.chat(self.prompt())
