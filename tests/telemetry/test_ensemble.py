"""Pages recorded from Triton after 20 requests to `pipeline`, sent four at a time.

Its steps are `resize`, `net` (in batches of 4) and `labels`. All are in Python, and it lists them
out of order.
"""

import json
from dataclasses import replace

import pytest

from loadtest.telemetry.pages import read_server_page
from servers import registry
from tests.servers.tools import DATA

TRITON = registry.find("triton")


@pytest.fixture
def pages():
    return json.loads((DATA / "triton-2.51-ensemble.json").read_text())


def read(pages):
    facts = TRITON.describe(pages.get, "pipeline")
    adapter = replace(TRITON, metrics={**TRITON.metrics, **facts.metrics})
    page = (DATA / "triton-2.51-ensemble.prom").read_text()
    return facts, read_server_page(page, adapter, "pipeline").values


@pytest.mark.parametrize("known_by", ["batching", "backend"])
def test_an_ensembles_figures_are_its_steps(pages, known_by):
    if known_by == "backend":
        pages["/v2/models/net/config"]["backend"] = "onnxruntime"
        pages["/v2/models/resize/config"]["dynamic_batching"] = {}
    facts, values = read(pages)
    assert facts.settings == {"model in the ensemble": "net", "batch limit": "8"}
    assert (values["requests"], values["images"], values["batches"]) == (20, 20, 5)
    phases = [values[f"{p}_seconds"] for p in ("decode", "inference", "postprocess", "queue")]
    assert phases == pytest.approx([0.174556, 1.312580, 0.185494, 0.318674 + 0.212497 + 0.402603])
    assert not facts.caches_replies


def test_no_batch_size_is_given_where_the_model_cannot_be_told(pages):
    del pages["/v2/models/net/config"]["dynamic_batching"]
    values = read(pages)[1]
    assert not values.keys() & {"images", "batches", "decode_seconds", "postprocess_seconds"}
    assert values["inference_seconds"] == pytest.approx(1.672644, rel=1e-4)  # the ensemble's own


def test_a_steps_response_cache_is_noticed(pages):
    pages["/v2/models/net/config"]["response_cache"] = {"enable": True}
    assert read(pages)[0].caches_replies


def test_a_plain_model_keeps_the_usual_metrics(pages):
    facts = TRITON.describe(pages.get, "net")
    assert not facts.metrics and not facts.caches_replies
