"""Cameras that each send frames on their own clock: how many can one replica carry?

    locust -f scenarios/cameras.py --concurrency 2,4,8 --fps 15 --slo 'dropped<1%,e2e_p95<200ms'

A frame is dropped while its camera's last one is unanswered. --frame-stride 3 sends one in three.
"""

from loadtest.swarm import VisionUser


class Camera(VisionUser):
    pattern = "cameras"
    defaults = {"fps": 15, "concurrency": "1,2,4"}

    def visit(self) -> None:
        self.infer()
