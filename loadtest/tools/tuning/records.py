"""tune.json, as records. It is rewritten after every launch, and a tune resumes from it.

These records are a released format. Add fields with defaults; never rename or reuse one.
"""

from typing import Literal

import msgspec

from loadtest.figures.schema import Unit

TUNE, PAGE = "tune.json", "tune.html"
FORMAT = 1

Result = Literal[
    # Of a sign-off. A trial can also fail, if no load would mend what it saw.
    "pass",
    "fail",
    "inconclusive",
    "ranked",  # the trial gave an estimate
    "dropped",  # it missed the SLO at half the load that it needed to win
    "broke",  # it did not start, ran out of memory, crashed or hung
    "skipped",  # it cannot fit this machine's GPUs, so it was not launched
]


class Estimate(msgspec.Struct, frozen=True):
    """The load at which one replica may break the SLO. It ranks, and is never quoted."""

    low: float
    likely: float
    high: float


class Trial(msgspec.Struct, kw_only=True):
    """One launch of one candidate."""

    candidate: int  # its place in the list of candidates; the baseline is 0
    settings: dict[str, str]
    role: Literal["trial", "sign-off"]
    result: Result
    reason: str = ""
    run: str | None = None  # the run folder
    log: str | None = None  # what the server printed, or else what the run did
    seconds: float = 0
    start_s: float | None = None  # of those, the ones before and after the load
    scouting_s: float | None = None  # and the load's, up to its first proof
    server_version: str | None = None
    price_per_hour: float | None = None
    estimate: Estimate | None = None
    latency_ms: float | None = None  # the p95 of `Tune.latency`, at its heaviest sound load
    accuracy: float | None = None
    visits_a_request: float = 1
    unit: Unit = "requests"  # of `estimate` and `capacity`
    in_force: dict[str, str] = {}  # the server's values for flags that the launch left out
    unsure_up_to: float | None = None  # at a given load: the heaviest that was not shown to fail
    # Only a sign-off that passed has these.
    capacity: float | None = None
    capacity_rps: float | None = None
    replicas: int | None = None
    monthly_cost: float | None = None
    cameras: int | None = None  # a replica
    limit_found: bool = False  # whether a heavier load was seen to fail


class Request(msgspec.Struct, kw_only=True):
    """What was asked for. It holds no key."""

    scenario: str
    flags: dict[str, str]
    vary: list[str] = []
    candidates_file: str | None = None
    locust_flags: list[str] = []
    directory: str  # that relative paths start from
    keys_hidden: bool = False  # whether `flags` lost a key
    # The flags that did, which `resume` must be given again, each with a slow hash of its text.
    withheld_digests: dict[str, str] = {}
    version: str = ""  # of loadtest
    digests: dict[str, str] = {}  # of the files that it names


class Tune(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    complete: bool = False
    launches: int = 0
    best: Trial | None = None
    baseline: Trial | None = None
    runner_up: Trial | None = None
    told_apart: bool | None = None  # the best from the runner-up
    monthly_saving: float | None = None  # the baseline's cost less the best's, if beyond chance
    # How many times apart two launches of the same settings came out, if by more than chance.
    repeat_gap: float | None = None
    launch_command: str | None = None
    trials: list[Trial] = []
    candidates: int = 0
    latency: str = ""  # what `Trial.latency_ms` measures, such as "ttft"
    simulated: bool = False
    breaks: list[str] = []  # when it was resumed
    request: Request
