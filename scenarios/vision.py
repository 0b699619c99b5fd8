"""Images to an Open Inference Protocol server, with accuracy where they have labels.

locust -f scenarios/vision.py --dataset photos/ --concurrency 1,4,16
"""

from loadtest.swarm import VisionUser


class Vision(VisionUser):
    def visit(self) -> None:
        self.infer()
