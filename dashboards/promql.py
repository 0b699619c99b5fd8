"""Pieces of PromQL. Names are given without `loadtest_`, and every result keeps its `run`."""


def now(name: str, *matchers: str) -> str:
    chosen = ", ".join(['run=~"$run"', 'model=~"$model"', *matchers])
    return f"loadtest_{name}{{{chosen}}}"


def rate(name: str, *matchers: str, by: str = "run") -> str:
    return f"sum by ({by}) (rate({now(name, *matchers)}[$__rate_interval]))"


def ratio(top: str, bottom: str, by: str = "run") -> str:
    """Of two counters. A gap, not a 0, while the second stands still."""
    return f"{rate(top, by=by)} / ({rate(bottom, by=by)} > 0)"


def quantile(metric: str, percent: int, by: str = "run") -> str:
    buckets = rate(f"{metric}_seconds_bucket", by=f"{by}, le")
    return f"histogram_quantile({percent / 100}, {buckets})"


def last(name: str, *matchers: str) -> str:
    """Stays on show after the run. The comparison drops NaN, which is a result taken back."""
    return f"(last_over_time({now(name, *matchers)}[$__range]) > -Inf)"


def of_valid_stages(name: str, *matchers: str) -> str:
    """Sorted, as Prometheus would otherwise return them in any order."""
    return f"sort({last(name, *matchers)} and on (run, stage) {last('stage_valid')} == 1)"


def cost(units: int, *counters: str) -> str:
    """Of `units` of work, in measured windows only: as load starts or stops it has no bound."""
    per_second = " + ".join(counters)
    price = f"{now('replica_cost_per_hour')} * on (run) group_left () {now('tested_replicas')}"
    window = now("stage_info", 'phase="window"')
    return (
        f"{price} / 3600 * {units} / on (run) group_left () ({per_second} > 0) "
        f"and on (run) {window}"
    )
