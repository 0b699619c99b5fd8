"""A capacity in the terms of those who own cameras."""

from loadtest.config.settings import Settings
from loadtest.cost.prices import HOURS_A_MONTH
from loadtest.figures.schema import Cameras, Pricing, StageFigures


def sign_off_cameras(stage: StageFigures, settings: Settings, pricing: Pricing | None) -> Cameras:
    """`stage` passed. A camera belongs to one replica, so a replica carries a whole number."""
    cameras, replicas = stage.concurrency or 0, settings.tested_replicas
    month = pricing.hourly_cost * HOURS_A_MONTH if pricing else None
    per_replica = cameras // replicas
    return Cameras(
        per_replica=per_replica,
        fps=settings.fps or 0,
        frame_stride=settings.frame_stride,
        cost_per_camera_month=month / per_replica if month is not None and per_replica else None,
    )
