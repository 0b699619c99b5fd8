"""Adapters for other servers that speak the Open Inference Protocol."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from servers.adapter import Adapter, Facts, Get, Metric

READY_PATH = "/v2/health/ready"


def server_metadata(get: Get) -> dict[str, Any]:
    """What `/v2` says; empty when the server does not speak the protocol."""
    metadata = get("/v2")
    return metadata if isinstance(metadata, dict) and "name" in metadata else {}


def _describe(get: Get, model: str) -> Facts:
    version = server_metadata(get).get("version")
    return Facts(version=str(version) if version else None)


def _describe_triton(get: Get, model: str) -> Facts:
    def config(name: str) -> dict[str, Any]:
        page = get(f"/v2/models/{quote(name, safe='')}/config")
        return page if isinstance(page, dict) else {}

    own = config(model)
    listed = (own.get("ensemble_scheduling") or {}).get("step") or []
    steps = {name: config(name) for step in listed if (name := step.get("model_name"))}
    # Pre- and post-processing are written in Python or DALI; the model is the step that is not.
    models = [name for name, step in steps.items() if step.get("backend") not in ("python", "dali")]
    main = next(iter(models or list(steps)[len(steps) // 2 :]), None)  # or else the middle one
    max_batch = (steps[main] if main else own).get("max_batch_size")
    return Facts(
        version=_describe(get, model).version,
        settings={"batch limit": str(max_batch)} if max_batch else {},
        caches_replies=any(
            (one.get("response_cache") or {}).get("enable") for one in (own, *steps.values())
        ),
        metrics=_ensemble_metrics(list(steps), main) if main else {},
    )


def _ensemble_metrics(steps: list[str], main: str) -> dict[str, Metric]:
    """An ensemble itself shows one execution a request and no queue. Its steps have the truth."""
    at = steps.index(main)
    computing = {"decode": steps[:at], "inference": [main], "postprocess": steps[at + 1 :]}
    metrics = {
        f"{phase}_seconds": replace(_TRITON["inference_seconds"], models=models)
        if models
        else replace(_TRITON[f"{phase}_seconds"], models=[main])
        for phase, models in computing.items()
    }
    metrics |= {key: replace(_TRITON[key], models=steps) for key in ("waiting", "queue_seconds")}
    return metrics | {key: replace(_TRITON[key], models=[main]) for key in ("images", "batches")}


def _named(
    name: str,
    metrics: dict[str, Metric],
    metrics_path: str | None = None,
    describe: Callable[[Get, str], Facts] = _describe,
) -> Adapter:
    return Adapter(
        name=name,
        protocol="oip",
        recognise=lambda get: server_metadata(get).get("name") == name,
        describe=describe,
        ready_path=READY_PATH,
        metrics_path=metrics_path,
        metrics=metrics,
    )


def _triton_seconds(phase: str) -> Metric:
    return Metric([f"nv_inference_{phase}_duration_us"], scale=1e-6)


_TRITON = {
    "waiting": Metric(["nv_inference_pending_request_count"]),
    "requests": Metric(["nv_inference_request_success"]),
    "images": Metric(["nv_inference_count"]),
    "batches": Metric(["nv_inference_exec_count"]),
    "queue_seconds": _triton_seconds("queue"),
    "decode_seconds": _triton_seconds("compute_input"),
    "inference_seconds": _triton_seconds("compute_infer"),
    "postprocess_seconds": _triton_seconds("compute_output"),
}

# Triton and MLServer keep their metrics on another port, which only the user can name.
# The generic adapter recognises all of them, so it comes last.
ADAPTERS = (
    _named("triton", _TRITON, describe=_describe_triton),
    _named("mlserver", {"requests": Metric(["model_infer_request_success_total"])}),
    _named(
        "kserve",
        {
            "requests": Metric(["request_predict_seconds_count"]),
            "decode_seconds": Metric(["request_preprocess_seconds_sum"]),
            "inference_seconds": Metric(["request_predict_seconds_sum"]),
            "postprocess_seconds": Metric(["request_postprocess_seconds_sum"]),
        },
        metrics_path="/metrics",
    ),
    Adapter(
        name="oip",
        protocol="oip",
        recognise=lambda get: bool(server_metadata(get)),
        describe=_describe,
        ready_path=READY_PATH,
    ),
)
