"""Batching, limits and unusual models, on tiny models whose answers are known."""

import dataclasses
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
from onnx import helper

from servers.adapter import COUNTERS, GAUGES
from servers.adapters.onnx import ADAPTER
from servers.vision import model
from servers.vision.batcher import Batcher
from servers.vision.options import Options
from tests.vision.helpers import (
    COLOURS,
    colour_model,
    encoded,
    plain,
    save_model,
    serving,
    wait_until,
)

RED, LIME, BLUE = map(plain, COLOURS)


def with_hook(path, hook):
    """The model, with `hook` called before each batch."""
    loaded = model.load(Options(model=path, max_batch=1))

    class Session:
        get_outputs = loaded.session.get_outputs

        def run(self, *arguments):
            hook()
            return loaded.session.run(*arguments)

    return dataclasses.replace(loaded, session=Session())


def test_a_request_larger_than_a_batch_comes_back_in_order(colours):
    assert colours.labels(*[RED, BLUE, LIME] * 7) == ["red", "blue", "lime"] * 7
    scores = colours.send(RED)[1]["top_score"][0]
    assert scores.sum() == pytest.approx(1) and scores.tolist() == sorted(scores, reverse=True)


def test_bad_images_get_a_4xx_and_spare_the_batch_that_waits(colour_file):
    huge = encoded(PIL.Image.new("1", (9000, 9000)))
    with serving(colour_file, max_batch=2, max_wait_ms=60_000) as client:
        with ThreadPoolExecutor() as pool:
            first = pool.submit(client.labels, RED)
            wait_until(lambda: client.reading("vision_images_waiting") == 1)
            assert client.send(huge) == (413, "image 0: it has over 64 megapixels")
            for bad in (RED[:60], b"", b"hello", b"\xff\xfe"):
                status, message = client.send(LIME, bad)
                assert status == 400 and message.startswith("image 1: ")
            assert (client.labels(BLUE), first.result()) == (["blue"], ["red"])
        assert client.reading("vision_batch_size_count") == 1
        assert client.reading('vision_requests_total{status="400"}') == 4


def test_a_full_queue_answers_503_and_recovers(colour_file):
    gate = threading.Event()
    loaded = with_hook(colour_file, lambda: gate.wait(60))
    with serving(colour_file, loaded, max_queue=3) as client, ThreadPoolExecutor() as pool:
        held = pool.submit(client.labels, RED, LIME, BLUE)
        wait_until(lambda: client.reading("vision_images_running") == 1)
        assert client.reading("vision_images_waiting") == 2
        assert client.send(RED)[0] == 503
        assert client.get("/v2/health/ready")
        gate.set()
        assert held.result() == COLOURS
        assert client.labels(RED) == ["red"]
        assert client.send(*[RED] * 4)[0] == 413


def test_a_client_that_gives_up_frees_its_place(colour_file):
    tensor = {"name": "pixels", "datatype": "FP32", "shape": [1, 3, 8, 8], "data": [0] * 192}
    body = json.dumps({"inputs": [tensor]})
    with serving(colour_file, max_batch=2, max_wait_ms=60_000) as client:
        with socket.create_connection(("127.0.0.1", client.port)) as connection:
            head = f"POST {client.path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall((head + body).encode())
            wait_until(lambda: client.reading("vision_images_waiting") == 1)
        wait_until(lambda: client.reading("vision_images_waiting") == 0)
        assert client.labels(RED) == ["red"]
        assert client.reading("vision_batch_size_sum") == 1


def test_a_failing_model_answers_500_and_the_server_lives_on(colour_file):
    divisors = iter([0, 1])
    with serving(colour_file, with_hook(colour_file, lambda: 1 / next(divisors))) as client:
        assert client.send(RED)[0] == 500
        assert client.labels(RED) == ["red"]


def test_a_batch_starts_when_full_or_when_its_wait_is_over():
    sizes = []
    batcher = Batcher(lambda images: sizes.append(len(images)) or images, 3, max_wait_s=0.5)
    futures = [batcher.submit(number) for number in range(7)]
    assert [future.result(60).outputs for future in futures] == list(range(7))
    batcher.close()
    assert sizes == [3, 3, 1]


@pytest.mark.parametrize(
    "request_",
    [
        "nonsense",
        {"inputs": []},
        {"inputs": [{"name": "pixels", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]},
        {"inputs": [{"name": "pixels", "datatype": "FP32", "shape": [0, 3, 8, 8], "data": []}]},
        {"inputs": [{"name": "encoded_image", "datatype": "INT8", "shape": [1], "data": [1]}]},
        {"inputs": [], "outputs": [{"name": "boxes"}]},
    ],
)
def test_a_wrong_request_gets_400_and_a_reason(colours, request_):
    status, _, body = colours("POST", colours.path, {}, json.dumps(request_).encode())
    assert status == 400 and json.loads(body)["error"]


def test_a_body_over_the_limit_gets_413(colours):
    assert colours.send(bytes(64 * 2**20)) == (413, "the request is over 64 MiB")


def test_the_adapters_metrics_count_requests_images_and_phases(colour_file):
    with serving(colour_file, max_batch=3, max_wait_ms=60_000) as client:
        client.labels(*[RED] * 6)
        found = {key: client.reading(metric.names[0]) for key, metric in ADAPTER.metrics.items()}
    assert found.keys() <= {*COUNTERS, *GAUGES}
    assert [found[key] for key in ("requests", "images", "batches", "waiting")] == [1, 6, 2, 0]
    assert all(value > 0 for key, value in found.items() if key.endswith("_seconds"))


@pytest.mark.parametrize("shape", [{"batch": 4}, {"batch": 1}, {"rows": 1}], ids=str)
def test_a_model_with_a_fixed_batch_size_takes_any_number_of_images(tmp_path, shape):
    with serving(colour_model(tmp_path, **shape)) as client:
        assert client.labels(BLUE) == ["blue"]
        assert client.labels(RED, LIME, BLUE, BLUE, LIME) == [*COLOURS, "blue", "lime"]
        assert client.reading("vision_batch_size_sum") == 6


def test_another_kind_of_model_returns_its_tensors(tmp_path):
    nodes = [helper.make_node("Neg", ["pixels"], ["mask"])]
    path = save_model(tmp_path / "mask.onnx", nodes, ["n", 3, "h", "w"], ["mask"])
    with serving(path, preprocess="size=4x6,mean=0,std=1") as client:
        _, outputs = client.send(RED, BLUE)
    assert list(outputs) == ["mask"] and outputs["mask"].shape == (2, 3, 4, 6)
    np.testing.assert_array_equal(outputs["mask"][:, :, 0, 0], [[-1, 0, 0], [0, 0, -1]])
