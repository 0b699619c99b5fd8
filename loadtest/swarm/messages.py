"""What the master and its workers say to each other, over Locust's own channel.

No clock reading crosses it, so the machines' clocks need not agree.
"""

import msgspec

from loadtest.runs.records import Health, Stage
from loadtest.workload.dataset import Row
from loadtest.workload.images import Image
from loadtest.workload.prompts import Calibration
from loadtest.workload.replay import Replay

ORDER, REPORT = "loadtest_order", "loadtest_report"


class Job(msgspec.Struct, tag=True, kw_only=True):
    """All that a worker needs for a run, but for keys, which it reads from its own environment."""

    flags: dict[str, str]
    kind: str
    url: str
    seed: int
    model: str = ""
    worker: int = 0
    workers: int = 1
    calibration: Calibration = Calibration()
    refused: list[str] = []  # request fields that the server does not take
    keep_alive: bool = True
    visit_s: float = 0
    rows: list[Row] = []
    images: list[Image] = []
    vision_plan: bytes = b""  # packed, so that only vision runs import its module
    replay: Replay | None = None


class Begin(msgspec.Struct, tag=True):
    stage: Stage


class Drain(msgspec.Struct, tag=True):
    """Send nothing more, and cancel what is still in flight after `seconds`."""

    seconds: float


class Dismiss(msgspec.Struct, tag=True):
    """The run is over."""


class Ready(msgspec.Struct, tag=True):
    problem: str | None = None


class Batch(msgspec.Struct, tag=True, kw_only=True):
    """Records since the last batch, and how the worker is doing."""

    stage: int
    lines: bytes  # as they go into requests.jsonl
    in_flight: int
    users: int
    started: int
    answering: bool  # whether the server gave a token or a good reply since the last batch
    window_done: bool  # whether every request that started in or before the window has ended
    cpu_share: float
    loop_lag_ms: float
    problem: str | None = None
    health: Health | None = None  # only in a stage's last batch


Order = Job | Begin | Drain | Dismiss
Report = Ready | Batch

pack = msgspec.msgpack.encode
unpack_order = msgspec.msgpack.Decoder(Order).decode
unpack_report = msgspec.msgpack.Decoder(Report).decode
