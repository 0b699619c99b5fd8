"""The real pretrained classifier, in a server started as users start it."""

import base64
import random

import numpy as np
import pytest
import tritonclient.http as triton

from loadtest.workload.images import bundled_images
from loadtest.workload.vision import Payloads, negotiate
from servers.adapters.onnx import ADAPTER
from servers.vision import model, pixels
from servers.vision.options import Options
from tests.vision.helpers import PHOTOS, running, serving

CAT, COFFEE = ((PHOTOS / name).read_bytes() for name in ("cat.jpg", "coffee.jpg"))


@pytest.fixture(scope="module")
def server():
    with running("--max-batch=4", "--max-wait-ms=50") as client:
        yield client


def test_it_names_the_cat_and_the_coffee(server):
    assert server.labels(CAT, COFFEE) == ["Egyptian cat", "espresso"]


def test_the_adapter_recognises_it_and_says_what_runs(server):
    assert ADAPTER.recognise(server.get)
    facts = ADAPTER.describe(server.get, "resnet18")
    assert (facts.provider, facts.precision) == ("cpu", "fp32")
    assert facts.settings.items() >= {"resolution": "224x224", "batch limit": "4"}.items()


def test_an_image_gets_the_same_answer_alone_and_inside_a_batch(server):
    _, alone = server.send(CAT)
    batches = server.reading("vision_batch_size_count")
    _, together = server.send(COFFEE, COFFEE, CAT, COFFEE)
    assert server.reading("vision_batch_size_count") - batches < 4
    assert together["top_class"][2].tolist() == alone["top_class"][0].tolist()
    np.testing.assert_allclose(together["top_score"][2], alone["top_score"][0], atol=1e-5)


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_own_client_is_served(server, binary):
    recipe = model.preprocess.Preprocess(crop=0.95, resample="bicubic")
    files = np.array([CAT if binary else base64.b64encode(CAT)], object)
    inputs = [
        triton.InferInput("encoded_image", [1], "BYTES").set_data_from_numpy(files, binary),
        triton.InferInput("input", [1, 3, 224, 224], "FP32").set_data_from_numpy(
            pixels.to_tensor(CAT, recipe)[None], binary
        ),
    ]
    wanted = [triton.InferRequestedOutput(name, binary) for name in ("top_label", "logits")]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("resnet18") and not client.is_model_ready("other")
        assert client.get_model_repository_index()[0]["name"] == "resnet18"
        replies = [client.infer("resnet18", [x], outputs=wanted, request_id="7") for x in inputs]
        with pytest.raises(triton.InferenceServerException, match="no model 'other'"):
            client.infer("other", inputs[:1])
    for reply in replies:
        assert reply.get_response()["id"] == "7"
        assert reply.as_numpy("top_label")[0, 0] == (b"Egyptian cat" if binary else "Egyptian cat")
    np.testing.assert_allclose(*(reply.as_numpy("logits") for reply in replies), atol=1e-4)


@pytest.mark.parametrize("preprocess", [None, "client"])
def test_the_bundled_photos_are_judged_right(server, preprocess):
    images = bundled_images().images
    plan = negotiate(
        server, model=None, images=images, per_request=5, preprocess=preprocess, class_names=None
    )
    assert bool(plan.recipe) == bool(preprocess) == len(plan.warnings)
    payloads = Payloads(plan, images)
    sent = payloads.next(random.Random(0))
    answers = payloads.read(sent, *server("POST", sent.path, sent.headers, sent.body)[1:])
    verdicts = {image.label: a.correct for image, a in zip(sent.images, answers, strict=True)}
    assert verdicts == {"Egyptian cat": True, "espresso": True, "tripod": True, None: None}


@pytest.mark.parametrize(("precision", "shrinks_by"), [("fp16", 2), ("int8", 4)])
def test_a_lower_precision_is_smaller_and_still_right(precision, shrinks_by, capsys):
    options = Options(precision=precision, max_batch=1)
    loaded = model.load(options)
    original = model.source.find(options.model).path
    assert original.stat().st_size / loaded.path.stat().st_size == pytest.approx(shrinks_by, 0.05)
    assert ("bundled photos" in capsys.readouterr().err) == (precision == "int8")
    with serving(options.model, loaded) as client:
        assert client.labels(CAT, COFFEE) == ["Egyptian cat", "espresso"]
        assert ADAPTER.describe(client.get, "resnet18").precision == precision
