"""The server's Prometheus metrics. `servers.adapters.onnx` maps them to loadtest's readings."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

PHASES = {
    "queue": "waiting for a decoder and for its batch",
    "decode": "being parsed, decoded and pre-processed",
    "inference": "in the model, with the rest of its batch",
    "postprocess": "having its reply made",
}
SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self, waiting: Callable[[], float], running: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.phases = {
            phase: Histogram(
                f"vision_{phase}_seconds",
                f"Time that a successful request spent {meaning}",
                buckets=SECONDS,
                registry=registry,
            )
            for phase, meaning in PHASES.items()
        }
        self.batch_size = Histogram(
            "vision_batch_size",
            "Images in a batch, without padding",
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
        self.requests = Counter(
            "vision_requests", "Inference requests by HTTP status", ["status"], registry=registry
        )
        for state, read in (("waiting", waiting), ("running", running)):
            gauge = Gauge(f"vision_images_{state}", f"Images {state} now", registry=registry)
            gauge.set_function(read)
