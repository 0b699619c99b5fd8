"""Hours at one rate, to see whether latency or memory drifts.

locust -f scenarios/soak.py --rate 5 --stage-time 8h --server-pid 1234
"""

from loadtest.swarm import LlmUser


class Soak(LlmUser):
    pattern = "soak"
    defaults = {"rate": 1, "stage-time": "2h"}

    def visit(self) -> None:
        self.chat(self.prompt())
