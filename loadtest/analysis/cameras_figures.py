"""The part of summary.json's verdict that is about cameras."""

import msgspec


class Cameras(msgspec.Struct, kw_only=True):
    per_replica: int
    fps: float  # frames that a camera makes
    frame_stride: int  # it sends one in this many
    cost_per_camera_month: float | None  # on a replica that carries `per_replica`, with tax
