"""All that is known of how the folders of earlier releases differ. Nothing else tells them apart.

What is written here describes releases that have shipped, so it must never change.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from loadtest.config.measures import BUILT_IN, OF_STREAMS
from loadtest.config.urls import HIDDEN
from loadtest.runs.records import Request, Run

# The defaults that runs had before `Run.resolved` recorded them.
# fmt: off
_FIRST_DEFAULTS = {
    "start-timeout": "20m", "endpoint": "chat", "connect-timeout": "10s", "idle-timeout": "60s",
    "request-timeout": "10m", "down-time": "15s", "find-capacity": "false", "max-rate": "1000",
    "time-budget": "30m", "arrivals": "poisson", "burstiness": "2", "max-in-flight": "4096",
    "speed-up": "1", "input-tokens": "256", "output-tokens": "128", "shared-prefix": "0%",
    "turns": "4", "think-time": "2s", "save-text": "false", "confidence": "95%", "headroom": "0%",
    "spares": "0", "tax": "0%", "measure-cost-split": "false", "metrics-host": "127.0.0.1",
    "sweep": "false", "tested-replicas": "1", "doubling-time": "15m",
}
# fmt: on
# Until 0.2, a run's measures followed from its tasks. With each is the field of its price.
_MEASURES = {
    "llm": ("ttft itl tpot e2e input_tokens output_tokens", "per_million_tokens"),
    "embeddings": ("e2e input_tokens", "per_million_tokens"),
    "rerank": ("e2e", "per_thousand_requests"),
    "vision": ("e2e images", "per_thousand_images"),
    "route": ("ttft itl e2e", "per_thousand_requests"),
}
_OF_A_PLUG_IN = ("ttft itl tpot e2e", "per_thousand_requests")
NO_DIGEST = ""  # of a key that an early tune withheld. Any key matches it


def run(run: Run) -> Run:
    """As today's release would have written it."""
    run.resolved = {**_FIRST_DEFAULTS, **run.resolved, **run.flags}
    if not run.measures:
        kinds = run.kind.split("+")
        given = {k: _MEASURES.get(k, _OF_A_PLUG_IN)[0].split() for k in (*kinds, "route")}
        leading, run.unit_cost = given[kinds[0]], _MEASURES.get(kinds[0], _OF_A_PLUG_IN)[1]
        names = [name for name in BUILT_IN if any(name in given[kind] for kind in kinds)]
        for name in sorted(names, key=lambda n: BUILT_IN[n].kind == "work" and n in leading):
            tasks = tuple(kind for kind in given if name in given[kind] and name in OF_STREAMS)
            run.measures.append(replace(BUILT_IN[name], tasks=tasks))
        if kinds[0] == "vision":
            run.measures.append(replace(BUILT_IN["accuracy"], title="Accuracy"))
    return run


def requests(run: Run, records: Iterable[Request]) -> Iterator[Request]:
    """The very first release took accuracy over every answer, and not once an image."""
    for request in records:
        for grade in request.grades if _is_the_first(run) else ():
            grade.item = None
        yield request


def is_priced_by_throughput(run: Run) -> bool:
    """Whether the signed stage's cost was spread over its throughput, and not its capacity."""
    return _is_the_first(run)


def sent_other_requests(run: Run, own_scenario: bool) -> bool:
    """Version 0.1 cut answers short and left repeats to the cache, but not of random prompts."""
    return "contents" not in run.digests and ("dataset" in run.flags or own_scenario)


def tune(stored: dict[str, Any]) -> dict[str, Any]:
    """tune.json. Version 0.1 had only rates, and marked each withheld key but a host's."""
    named = stored["best"], stored["baseline"], stored["runner_up"]
    for trial in filter(None, [*stored["trials"], *named]):
        trial.setdefault("capacity", trial["capacity_rps"])
    request = stored["request"]
    request.setdefault("version", "0.1.0")
    if not request.get("withheld_digests"):
        marked = [name for name, text in request["flags"].items() if HIDDEN in text]
        withheld = marked or ["host"] * request["keys_hidden"]
        request["withheld_digests"] = dict.fromkeys(withheld, NO_DIGEST)
    return stored


def tuned_otherwise(version: str, flags: Mapping[str, str], scenario: str) -> bool:
    """The same for a tune. Version 0.1 also signed a closed loop for a rate."""
    differs = flags.keys() & {"dataset", "concurrency"} or scenario.endswith(".py")
    return version == "0.1.0" and bool(differs)


def _is_the_first(run: Run) -> bool:
    return run.visit_s is None
