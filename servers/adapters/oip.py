"""Adapters for other servers that speak the Open Inference Protocol."""

from typing import Any

from servers.adapter import Adapter, Facts, Get, Metric

READY_PATH = "/v2/health/ready"


def server_metadata(get: Get) -> dict[str, Any]:
    """What `/v2` says; empty when the server does not speak the protocol."""
    metadata = get("/v2")
    return metadata if isinstance(metadata, dict) and "name" in metadata else {}


def _describe(get: Get, model: str) -> Facts:
    version = server_metadata(get).get("version")
    return Facts(version=str(version) if version else None)


def _named(name: str, metrics: dict[str, Metric], metrics_path: str | None = None) -> Adapter:
    return Adapter(
        name=name,
        protocol="oip",
        recognise=lambda get: server_metadata(get).get("name") == name,
        describe=_describe,
        ready_path=READY_PATH,
        metrics_path=metrics_path,
        metrics=metrics,
    )


def _triton_seconds(phase: str) -> Metric:
    return Metric([f"nv_inference_{phase}_duration_us"], scale=1e-6)


# Triton and MLServer keep their metrics on another port, which only the user can name.
# The generic adapter recognises all of them, so it comes last.
ADAPTERS = (
    _named(
        "triton",
        {
            "waiting": Metric(["nv_inference_pending_request_count"]),
            "requests": Metric(["nv_inference_request_success"]),
            "images": Metric(["nv_inference_count"]),
            "batches": Metric(["nv_inference_exec_count"]),
            "queue_seconds": _triton_seconds("queue"),
            "decode_seconds": _triton_seconds("compute_input"),
            "inference_seconds": _triton_seconds("compute_infer"),
            "postprocess_seconds": _triton_seconds("compute_output"),
        },
    ),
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
