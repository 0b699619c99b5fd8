"""Images for hours at one rate, to see whether latency, memory or the answers drift.

locust -f scenarios/vision_soak.py --rate 10 --stage-time 8h
"""

from loadtest.swarm import VisionUser


class VisionSoak(VisionUser):
    pattern = "soak"
    defaults = {"rate": 5, "stage-time": "2h"}

    def visit(self) -> None:
        self.infer()
