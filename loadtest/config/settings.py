"""Flags, parsed once into frozen settings. Reads no file and no environment."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from loadtest.config.lengths import Length
from loadtest.config.options import OPTIONS
from loadtest.config.slo import Limit
from servers.errors import SetupError

# Flag names without their dashes, and the text given for each. Locust's `host` is among them.
Flags = Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One field a flag; `options.py` says what each means. Times are in seconds."""

    flags: Flags
    host: str | None

    server: str | None = None
    model: str | None = None
    launch: str | None = None
    server_args: tuple[str, ...] = ()
    server_python: str | None = None
    start_timeout: float
    server_pid: int | None = None
    server_metrics_url: str | None = None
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
    find_capacity: bool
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
    save_text: bool

    slo: tuple[Limit, ...] = ()
    confidence: float
    peak_rate: float | None = None
    average_rate: float | None = None
    headroom: float
    spares: int
    replicas: int | None = None
    price_per_hour: float | None = None
    currency: str | None = None
    exchange_rate: float | None = None
    tax: float

    measure_cost_split: bool
    out: str | None = None
    metrics_port: int | None = None
    metrics_host: str


def parse_settings(flags: Flags) -> Settings:
    values = {}
    for option in OPTIONS.values():
        if (text := flags.get(option.name, option.default)) is None:
            continue
        try:
            values[option.field] = option.parse(text.strip())
        except ValueError as expected:
            shown = "" if option.private else f", not '{text}'"
            raise SetupError(f"--{option.name} takes {expected}{shown}.") from None
    return Settings(flags=dict(flags), host=flags.get("host"), **values)


def check_sign_off(settings: Settings, kind: str) -> None:
    """Refuse judging and pricing flags that cannot give a true figure for this kind of scenario."""
    for problem in _sign_off_problems(settings, kind):
        raise SetupError(problem)


def check_run(settings: Settings, kind: str, pattern: str) -> None:
    """Refuse flags that contradict each other, or that this scenario would silently ignore."""
    for problem in _run_problems(settings, kind, pattern):
        raise SetupError(problem)
    check_sign_off(settings, kind)


def _sign_off_problems(settings: Settings, kind: str) -> Iterator[str]:
    if settings.exchange_rate and not settings.currency:
        yield "--exchange-rate needs --currency, the currency it converts the price to."
    for name in ("peak-rate", "average-rate", "replicas"):
        if name in settings.flags and not settings.slo:
            yield f"--{name} needs --slo, because capacity is the load that meets your limits."
    if settings.average_rate and not (settings.peak_rate or settings.replicas):
        yield "--average-rate needs --peak-rate or --replicas, to know the fleet that is paid for."
    if settings.peak_rate and (settings.average_rate or 0) > settings.peak_rate:
        yield "--average-rate is above --peak-rate. Check which is which."
    for limit in settings.slo:
        if kind != "llm" and limit.metric not in ("e2e", "errors"):
            yield f"--slo: {kind} replies have no {limit.metric}. Use e2e, as in 'e2e_p95<200ms'."


_ONLY_FOR = {
    "vision": ("provider", "precision", "preprocess", "class-names"),
    "llm": ("trace", "images", "measure-cost-split", "output-tokens"),
}


def _run_problems(settings: Settings, kind: str, pattern: str) -> Iterator[str]:
    given = settings.flags
    loads = [f"--{n}" for n in ("concurrency", "rate", "find-capacity", "trace") if n in given]
    if len(loads) > 1:
        yield f"{' and '.join(loads)} each set the load. Give one of them."
    if settings.host and settings.launch:
        yield "--host names a running server and --launch starts one. Give one of them."
    for name in ("server-args", "server-python", "provider", "precision"):
        if name in given and settings.host:
            yield f"--{name} applies to a server that loadtest starts. Drop it, or drop --host."
    for name in ("server", "server-pid"):
        if name in given and not settings.host and given[name] != settings.launch:
            yield f"--{name} describes a running server. Add --host, or start one with --launch."
    if settings.find_capacity and not settings.slo:
        yield "--find-capacity needs --slo, such as --slo 'e2e_p95<2s,errors<1%'."
    for only, names in _ONLY_FOR.items():
        for name in names:
            if name in given and kind != only:
                yield f"--{name} applies to {only} scenarios, and this one is {kind}. Drop it."
    if "input-tokens" in given and kind == "vision":
        yield "--input-tokens does not apply to images. Drop it."
    for source in ("dataset", "trace"):
        for name in ("input-tokens", "shared-prefix", "measure-cost-split"):
            if source in given and name in given:
                yield f"--{name} needs synthetic prompts, and --{source} replaces them. Drop one."
    if settings.trace and (settings.dataset or "output-tokens" in given):
        yield "--trace sets each request's lengths. Drop --dataset and --output-tokens."
    if pattern == "replay" and not settings.trace:
        yield "The replay scenario needs --trace PATH."
    if pattern == "spike" and loads not in ([], ["--rate"]):
        yield "A spike takes its base load from --rate, and its burst from --spike-rate."
    if pattern == "soak" and (settings.find_capacity or settings.trace):
        yield "A soak holds one load. Give --rate or --concurrency."
    if pattern != "spike" and (settings.spike_rate or settings.spike_time):
        yield "--spike-rate and --spike-time belong to the spike scenario: loadtest run spike."
