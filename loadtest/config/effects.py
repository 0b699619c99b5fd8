"""When each flag has an effect. One that was given and has none stops the command.

Whoever gives a flag believes that the figures reflect it, so passing it over would mislead.
"""

from collections.abc import Collection, Iterator

from loadtest.config.options import LAUNCH_FLAGS
from loadtest.config.settings import Settings

# Only the scenario's code can use these, and it must name one of the members to do so.
_MEMBERS = {
    "turns": ("turns",),
    "think-time": ("think", "think_time"),
    "dataset": ("prompt", "infer", "dataset", "send"),
    "input-tokens": ("prompt", "input_tokens"),
    "shared-prefix": ("prompt",),
    "output-tokens": ("chat", "output_tokens", "send"),
    "images": ("images", "image_files", "send"),
    "images-per-request": ("images", "image_files", "infer", "send"),
    "extra-body": ("chat", "embed", "rerank", "send"),
    "model-alias": ("chat", "embed", "rerank", "send"),
    "save-text": ("chat", "embed", "rerank", "request", "send"),
}


def idle_flags(
    settings: Settings, pattern: str, members: Collection[str] | None = None
) -> Iterator[tuple[str, str]]:
    """Each flag that is set to no effect, and what it would need.

    `members` are the attributes that the scenario's code names, where there is such code.
    """
    for names, holds, needs in _conditions(settings, pattern):
        yield from ((n, needs) for n in names.split() if n in settings.flags and not holds)
    for name, users in _MEMBERS.items():
        if name in settings.flags and members is not None and not any(u in members for u in users):
            yield name, f"a scenario that uses self.{users[0]}"


def _conditions(settings: Settings, pattern: str) -> list[tuple[str, object, str]]:
    """Flags, whether they have an effect, and what it takes."""
    s = settings
    chooses = s.find_capacity or s.sweep
    draws_arrivals = s.rate or chooses or (pattern in ("spike", "soak") and not s.concurrency)
    open_loop = draws_arrivals or s.trace
    reads_gpus = s.server_pid or s.gpu_metrics_url or s.server_metrics_url or not s.host
    addresses = s.host or "", *s.server_metrics_url, *s.gpu_metrics_url
    return [
        (" ".join(LAUNCH_FLAGS), not s.host, "a server that loadtest starts, not --host"),
        ("server", s.host or s.server == s.launch, "the --host of a running server"),
        ("server-pid", s.host, "the --host of a running server"),
        ("gpus", reads_gpus, "--launch, --server-pid or --gpu-metrics-url"),
        ("ca-file", any(a.lower().startswith("https:") for a in addresses), "an https address"),
        ("min-rate", s.find_capacity, "--find-capacity"),
        ("max-rate time-budget", chooses, "--find-capacity or --sweep"),
        ("arrivals", draws_arrivals, "--rate, --sweep or --find-capacity"),
        ("burstiness", s.arrivals in ("bursty", "gamma"), "--arrivals bursty"),
        ("max-in-flight", open_loop or pattern == "cameras", "an open loop, such as --rate"),
        ("spawn-rate", not open_loop and pattern != "cameras", "a closed loop, such as -u"),
        ("speed-up", s.trace, "--trace"),
        ("warmup-time", not s.trace, "a load other than --trace, which is replayed whole"),
        ("spike-rate spike-time", pattern == "spike", "the spike scenario"),
        ("fps frame-stride", pattern == "cameras", "the cameras scenario"),
        (
            "input-tokens shared-prefix",
            not (s.dataset or s.trace),
            "synthetic prompts, which --dataset and --trace replace",
        ),
        ("dataset output-tokens measure-cost-split", not s.trace, "a load other than --trace"),
        ("headroom spares cold-start doubling-time routing", s.slo, "--slo"),
        ("currency exchange-rate tax", s.price_per_hour is not None, "--price-per-hour"),
        (
            "peak-rate average-rate",
            open_loop or pattern == "cameras",
            "--rate or --find-capacity: a closed loop signs for users, and takes --peak-users",
        ),
        ("peak-visits", open_loop, "--rate or --find-capacity"),
        ("peak-users", not open_loop, "a closed loop: --concurrency"),
        ("metrics-host", s.metrics_port, "--metrics-port"),
    ]
