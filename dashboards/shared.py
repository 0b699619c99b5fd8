"""Panels that stand on more than one dashboard."""

from dashboards.panels import Line, Panel, figure, graph
from dashboards.promql import last, now, quantile, rate, ratio


def origin(width: int) -> Panel:
    # The two flags as one number, so that one panel can say all that limits the figures.
    simulated = last("simulated")
    estimated = f"({last('tokens_estimated')} or {simulated} * 0)"
    return figure(
        "Figures are",
        "A simulator's figures show how the tool works, and say nothing about real hardware.",
        "none",
        Line("{{run}} · {{model}}", f"{simulated} * 2 + {estimated}"),
        width,
        words={
            0: ("Measured", "green"),
            1: ("Measured; tokens estimated", "yellow"),
            2: ("SIMULATED", "orange"),
            3: ("SIMULATED; tokens estimated", "orange"),
        },
    )


def stage(width: int) -> Panel:
    return figure(
        "Stage now",
        "The stage that is running, with its load and phase. Empty between stages and after a run.",
        "none",
        Line(
            "{{load}} · {{phase}}", f"{now('stage_info')} * on (run) group_left () {now('stage')}"
        ),
        width,
    )


def latency(title: str, help_text: str, metric: str) -> Panel:
    return graph(
        title,
        f"{help_text} Successful requests, on a log scale. A dashed line is an SLO limit.",
        "s",
        *(Line(f"p{percent}", quantile(metric, percent)) for percent in (50, 95, 99)),
        Line("{{limit}}", now("slo_limit_seconds", f'metric="{metric}"'), dashed="red"),
        log=True,
    )


def attainment() -> Panel:
    return graph(
        "SLO attainment",
        "The share of recent requests (for ITL, gaps) that met each limit, and dashed, the share "
        "that must. A failure misses every limit.",
        "percentunit",
        Line("{{limit}}", f"1 - {ratio('slo_misses_total', 'slo_samples_total', 'run, limit')}"),
        Line("needed for {{limit}}", now("slo_objective_ratio"), dashed="red"),
        top=1,
    )


def requests() -> Panel:
    return graph(
        "Requests a second",
        "Sent, and ended by outcome. An open loop's target counts visits, which may each make "
        "several requests. Sent above ok means a growing backlog.",
        "reqps",
        Line("sent", rate("requests_started_total")),
        Line("{{outcome}}", rate("requests_total", by="run, outcome")),
        Line("target", now("target_arrivals_per_second"), dashed="text"),
    )


def in_flight() -> Panel:
    return graph(
        "Requests in flight",
        "Sent and not yet answered, beside a closed loop's target. Users also counts those who "
        "are thinking.",
        "short",
        Line("in flight", now("requests_in_flight")),
        Line("users", now("users")),
        Line("target users", now("target_users"), dashed="text"),
    )


def queue(width: int = 8) -> Panel:
    return graph(
        "Server queue",
        "What the server says it is working on, and what waits. Lasting waits mean it is full.",
        "short",
        Line("running {{host}}", now("server_running")),
        Line("waiting {{host}}", now("server_waiting")),
        width=width,
    )


def kv_cache(width: int = 8) -> Panel:
    return graph(
        "KV cache",
        "The share in use. vLLM reserves its GPU memory at start, so this is its real memory load.",
        "percentunit",
        Line("in use {{host}}", now("server_kv_cache_ratio")),
        width=width,
        top=1,
    )


def gpu_utilisation(width: int = 8) -> Panel:
    return graph(
        "GPU utilisation",
        "The share of time in which a kernel ran: the mean over the server's GPUs, or the busiest "
        "one's where those are not known (--gpus). 100% does not mean full.",
        "percentunit",
        Line("busy {{host}}", now("gpu_utilisation_ratio")),
        width=width,
        top=1,
    )


def end_to_end() -> Panel:
    return latency("End-to-end latency", "From the send to the end of the reply.", "e2e")


def hardware() -> list[Panel]:
    memory = graph(
        "Memory",
        "The server's GPU and resident memory. For a server on another machine, give "
        "--gpu-metrics-url.",
        "bytes",
        Line("GPU used {{host}}", now("gpu_memory_used_bytes")),
        Line("resident {{host}}", now("server_resident_memory_bytes")),
        Line("GPU size {{host}}", now("gpu_memory_size_bytes"), dashed="text"),
        width=6,
    )
    power = graph(
        "GPU power",
        "Drawn by all the server's GPUs.",
        "watt",
        Line("power {{host}}", now("gpu_power_watts")),
        width=6,
    )
    cpu = graph(
        "Server CPU",
        "Cores that the server's processes keep busy. Needs a launched server or --server-pid.",
        "short",
        Line("cores", rate("server_cpu_seconds_total")),
        width=6,
    )
    return [gpu_utilisation(6), memory, power, cpu]


def generator() -> list[Panel]:
    return [
        graph(
            "Generator CPU",
            "The busiest worker's share of one core. Near 100%, add workers with --processes.",
            "percentunit",
            Line("CPU", now("generator_cpu_ratio")),
            width=12,
        ),
        graph(
            "Generator lag",
            "The longest stall of a worker's event loop. Stalls delay requests that are due.",
            "s",
            Line("longest stall", now("generator_lag_seconds")),
            width=12,
        ),
    ]
