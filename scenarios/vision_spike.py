"""Images at a base rate, in a burst, and at the base rate again: how long does recovery take?

locust -f scenarios/vision_spike.py --rate 5 --spike-rate 60 --spike-time 10s --stage-time 2m
"""

from loadtest.swarm import VisionUser


class VisionSpike(VisionUser):
    pattern = "spike"
    defaults = {"rate": 5, "stage-time": "60s"}

    def visit(self) -> None:
        self.infer()
