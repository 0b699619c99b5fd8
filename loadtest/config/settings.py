"""Flags, parsed once into frozen settings. Reads no file and no environment."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from loadtest.config.lengths import Length
from loadtest.config.options import DEFAULTS, LOAD_FLAGS, OPTIONS, PEAK_FLAGS
from loadtest.config.slo import Limit
from servers.errors import SetupError

# Flag names without their dashes, and the text given for each. Locust's `host` and
# `spawn-rate` are among them.
Flags = Mapping[str, str]
EMPTY_SLO = "--slo is empty, as when a script's variable is not set. Give limits, or drop it."

# Lists step up gently. 8,192 and 16,384 rise 24-fold, and 32,768 too.
_WIDEST_STEP = 10


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One field a flag; `options.py` says what each means. Times are in seconds."""

    flags: Flags
    host: str | None
    spawn_rate: float | None = None  # Locust's -r
    # How flags that may be slips were read. Every output shows these before its result.
    notices: tuple[str, ...] = ()

    server: str | None = None
    model: str | None = None
    model_alias: tuple[str, ...] = ()
    launch: str | None = None
    server_args: tuple[str, ...] = ()
    server_python: str | None = None
    start_timeout: float
    server_pid: int | None = None
    server_metrics_url: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    gpu_metrics_url: tuple[str, ...] = ()
    provider: str | None = None
    precision: str | None = None

    api_key_env: str | None = None
    header: Mapping[str, str] = field(default_factory=dict)
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    ca_file: str | None = None
    endpoint: str
    connect_timeout: float
    idle_timeout: float
    request_timeout: float
    down_time: float

    concurrency: tuple[int, ...] = ()
    rate: tuple[float, ...] = ()
    sweep: bool
    find_capacity: bool
    min_rate: float | None = None
    max_rate: float
    time_budget: float
    stage_time: float | None = None
    warmup_time: float | None = None
    arrivals: str
    burstiness: float
    max_in_flight: int
    trace: str | None = None
    speed_up: float
    spike_rate: float | None = None
    spike_time: float | None = None
    fps: float | None = None
    frame_stride: int = 1
    seed: int | None = None

    input_tokens: tuple[Length, ...]
    output_tokens: Length
    shared_prefix: float
    dataset: str | None = None
    turns: int
    think_time: float
    images: str | None = None
    images_per_request: int | None = None
    uplink: float | None = None
    preprocess: str | None = None
    class_names: str | None = None
    embedding_output: str | None = None
    save_text: bool

    slo: tuple[Limit, ...] = ()
    confidence: float
    peak_rate: float | None = None
    peak_visits: float | None = None
    peak_users: int | None = None
    average_rate: float | None = None
    headroom: float
    spares: int
    replicas: int | None = None
    tested_replicas: int
    routing: str | None = None
    cold_start: float | None = None
    doubling_time: float
    price_per_hour: float | None = None
    currency: str | None = None
    exchange_rate: float | None = None
    tax: float

    measure_cost_split: bool
    out: str | None = None
    metrics_port: int | None = None
    metrics_host: str

    @property
    def peak(self) -> float | None:
        """The demand, in whichever unit it was given."""
        return self.peak_rate or self.peak_visits or self.peak_users


def parse_settings(flags: Flags, resolved: Flags | None = None) -> Settings:
    """`resolved` is an earlier run's, so that a later default cannot change that run."""
    texts = {**DEFAULTS, **{n: text for n, text in (resolved or {}).items() if n in DEFAULTS}}
    texts |= {name: text for name, text in flags.items() if text.strip() or name != "slo"}
    values = {}
    for option in OPTIONS.values():
        if (text := texts.get(option.name)) is None:
            continue
        try:
            values[option.field] = option.parse(text.strip())
        except ValueError as expected:
            shown = "" if option.private else f", not '{text}'"
            raise SetupError(f"--{option.name} takes {expected}{shown}.") from None
    if "spawn-rate" in flags:
        values["spawn_rate"] = float(flags["spawn-rate"])
    notices = tuple(_notices(flags))
    return Settings(flags=dict(flags), host=flags.get("host"), notices=notices, **values)


def _notices(flags: Flags) -> Iterator[str]:
    for name in ("input-tokens", "rate", "concurrency"):
        if _may_be_one_number(text := flags.get(name, "")):
            yield (
                f"--{name} {text} was read as a list: {' and '.join(text.split(','))}. For one "
                "number, write it without a comma."
            )


def _may_be_one_number(text: str) -> bool:
    """As 8,192 and 1,00,000 may. A list of round steps, such as 128,512 or 50,100, is left be."""
    if not re.fullmatch(r"[1-9]\d{0,2}(,\d\d)*(,\d{3})+", text):
        return False
    steps = [int(part) for part in text.split(",")]
    return not all(low < high <= _WIDEST_STEP * low for low, high in pairwise(steps))


def sign_off_problems(settings: Settings) -> Iterator[str]:
    """Judging and pricing flags that cannot give a true figure."""
    if settings.exchange_rate and not settings.currency:
        yield "--exchange-rate needs --currency, the currency it converts the price to."
    for name in (*PEAK_FLAGS, "average-rate", "replicas"):
        if name in settings.flags and not settings.slo:
            yield f"--{name} needs --slo, because capacity is the load that meets your limits."
    if len(peaks := [f"--{name}" for name in PEAK_FLAGS if name in settings.flags]) > 1:
        yield f"{' and '.join(peaks)} each set the demand. Give one of them."
    if settings.average_rate and not (settings.peak or settings.replicas):
        yield "--average-rate needs --peak-rate or --replicas, to know the fleet that is paid for."
    if settings.peak_rate and (settings.average_rate or 0) > settings.peak_rate:
        yield "--average-rate is above --peak-rate. Check which is which."


def run_problems(settings: Settings, pattern: str) -> Iterator[str]:
    """Flags that contradict each other, or the scenario's pattern."""
    given = settings.flags
    loads = [f"--{n}" for n in LOAD_FLAGS if n in given]
    if len(loads) > 1:
        yield f"{' and '.join(loads)} each set the load. Give one of them."
    if settings.host and settings.launch:
        yield "--host names a running server and --launch starts one. Give one of them."
    if "slo" in given and not settings.slo:
        yield EMPTY_SLO
    if settings.find_capacity and not settings.slo:
        yield "--find-capacity needs --slo, such as --slo 'e2e_p95<2s,errors<1%'."
    if settings.min_rate and settings.min_rate > settings.max_rate:
        yield "--min-rate is above --max-rate. Check which is which."
    if pattern == "replay" and not settings.trace:
        yield "The replay scenario needs --trace PATH."
    if pattern == "spike" and loads not in ([], ["--rate"]):
        yield "A spike takes its base load from --rate, and its burst from --spike-rate."
    if pattern == "soak" and (settings.find_capacity or settings.sweep or settings.trace):
        yield "A soak holds one load. Give --rate or --concurrency."
    if pattern == "cameras" and loads not in ([], ["--concurrency"]):
        yield "Cameras keep their own clocks. Give their number with --concurrency, and --fps."
    if pattern == "cameras" and not settings.fps:
        yield "Cameras need --fps, the frames that each one takes a second."
