"""What the master and its workers say to each other, over Locust's own channel.

No clock reading crosses it, so the machines' clocks need not agree.
"""

import msgspec

from loadtest.engine.briefing import Briefing, TrialVisits
from loadtest.engine.workers import Batch
from loadtest.runs.records import Stage

ORDER, REPORT = "loadtest_order", "loadtest_report"


class TryVisits(msgspec.Struct, tag=True):
    """Answered by `TrialVisits`."""


class Begin(msgspec.Struct, tag=True):
    stage: Stage
    visit_s: float  # on the idle server
    closing: list[str]  # as trial visits found


class Drain(msgspec.Struct, tag=True):
    """Send nothing more, and cancel what is still in flight after `seconds`."""

    seconds: float


class Dismiss(msgspec.Struct, tag=True):
    """The run is over."""


class Ready(msgspec.Struct, tag=True):
    """The answer to a `Briefing`."""

    problem: str | None = None


Order = Briefing | TryVisits | Begin | Drain | Dismiss
Report = Ready | TrialVisits | Batch

pack = msgspec.msgpack.encode
unpack_order = msgspec.msgpack.Decoder(Order).decode
unpack_report = msgspec.msgpack.Decoder(Report).decode
