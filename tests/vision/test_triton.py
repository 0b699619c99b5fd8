"""What is read from Triton's configs, in the form that its documentation gives."""

import pytest

from loadtest.telemetry.pages import read_server_page
from servers import registry
from servers.adapter import Adapter

STEPS = ("resize", "resnet", "label")
PAGES = {
    "/v2/models/all/config": {"ensemble_scheduling": {"step": [{"model_name": n} for n in STEPS]}},
    "/v2/models/resize/config": {"backend": "dali", "max_batch_size": 256},
    "/v2/models/resnet/config": {"backend": "onnxruntime", "max_batch_size": 16},
    "/v2/models/label/config": {"backend": "python", "response_cache": {"enable": True}},
}
# By model: executions, and microseconds queueing and computing.
COUNTERS = ("exec_count", "queue_duration_us", "compute_infer_duration_us")
FIGURES = {
    "all": (100, 0, 9e6),
    "resize": (50, 1e6, 2e6),
    "resnet": (10, 3e6, 6e6),
    "label": (100, 0, 1e6),
}


def test_an_ensembles_figures_are_those_of_its_steps():
    facts = registry.find("triton").describe(PAGES.get, "all")
    assert facts.settings == {"batch limit": "16"} and facts.caches_replies
    page = "".join(
        f'nv_inference_{counter}{{model="{model}",version="1"}} {values[at]}\n'
        for at, counter in enumerate(COUNTERS)
        for model, values in FIGURES.items()
    )
    adapter = Adapter(name="triton", protocol="oip", metrics=facts.metrics)
    seconds = {"queue": 4, "decode": 2, "inference": 6, "postprocess": 1}
    expected = {"batches": 10} | {f"{phase}_seconds": value for phase, value in seconds.items()}
    assert read_server_page(page, adapter, "all").values == pytest.approx(expected)


def test_a_plain_model_keeps_the_usual_metrics():
    facts = registry.find("triton").describe(PAGES.get, "resnet")
    assert not facts.metrics and not facts.caches_replies
