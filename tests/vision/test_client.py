"""Negotiation, payloads and judging, against the real server and other servers' replies."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from loadtest.workload import labels, vision
from loadtest.workload.images import Image
from loadtest.workload.vision import Payloads
from loadtest.workload.vision_replies import Answer
from servers.errors import SetupError
from servers.protocols import oip
from servers.vision.classes import read_names
from tests.vision.helpers import COLOURS, TENSOR, captured, negotiate, plain, pretend, serving

NAMES = ["n01443537 goldfish, Carassius auratus", "Egyptian cat", "crane", "crane", "plane"]


def answers(http, plan, images):
    payloads, rng, found = Payloads(plan, images), random.Random(0), {}
    for _ in images:
        sent = payloads.next(rng)
        read = payloads.read(sent, *http("POST", sent.path, sent.headers, sent.body)[1:])
        found |= {image.label: answer for image, answer in zip(sent.images, read, strict=True)}
    return found


def recorded(server):
    def http(method, path, headers, body):
        if path == "/v2/models/resnet18":
            return captured(server, "model")
        if path != "/v2/models/resnet18/infer":
            return captured(server, "error_unknown_model")
        if oip.HEADER_LENGTH not in headers:
            return captured(server, "infer_json")
        return captured(server, "error_bad_shape" if server == "mlserver" else "infer_binary")

    return http


@pytest.mark.parametrize("preprocess", [None, "client", "client,mean=0,std=1"])
@pytest.mark.parametrize("binary", [True, False])
def test_each_image_gets_its_own_answer(colours, images, preprocess, binary):
    def http(method, path, headers, body):
        refused = oip.HEADER_LENGTH in headers and not binary
        return (422, {}, b"") if refused else colours(method, path, headers, body)

    images[2] = Image(images[2].path, "RED")
    plan = negotiate(http, images, per_request=2, preprocess=preprocess)
    assert (plan.model, plan.binary) == ("colours", binary)
    assert bool(plan.recipe) == bool(preprocess)
    payloads, rng = Payloads(plan, images), random.Random(0)
    assert len({bytes(payloads.next(rng).body) for _ in range(30)}) == 30  # each new to a cache
    assert answers(http, plan, images) == {
        "red": Answer("red", True),
        "lime": Answer("lime", True),
        "RED": Answer("blue", False),
    }


def test_the_model_may_be_named_as_it_was_to_the_server(colours, colour_file, images):
    assert negotiate(colours, images, model=colour_file).model == "colours"


@pytest.mark.parametrize("server", ["pytriton", "mlserver", "kserve"])
def test_other_servers_scores_are_judged_by_index(server, images):
    best = np.argmax(json.loads(captured(server, "infer_json")[2])["outputs"][0]["data"])
    images = [Image(images[0].path, str(best)), Image(images[1].path, str(best + 1))]
    described = "input=input,size=32" if server == "kserve" else None
    plan = negotiate(recorded(server), images, model="resnet18", preprocess=described)
    assert (bool(plan.recipe), plan.binary) == (True, server != "mlserver")
    assert "this is assumed: size=" in plan.warnings[-1]
    found = answers(recorded(server), plan, images)
    assert [found[image.label].correct for image in images] == [True, False]


def test_what_stops_a_run_is_said_with_its_cure(colours, images):
    for http, given, message in [
        (colours, {"model": "nope"}, "no ready model 'nope'.* It serves: colours"),
        (colours, {"per_request": 300}, "256 images.*Lower --images-per-request"),
        (colours, {"preprocess": "mean=0"}, "--server-args"),
        (colours, {"preprocess": "input=nope"}, "encoded_image .BYTES"),
        (recorded("pytriton"), {}, "with --model"),
        (recorded("kserve"), {"model": "resnet18"}, "--preprocess input="),
        (pretend({}, listed="ab"), {}, "several models: a, b"),
        (pretend({}, TENSOR | {"shape": [4, 3, 8, 8]}), {}, "--images-per-request 4"),
        (lambda *request: (401, {}, b""), {}, "--api-key-env"),
        (lambda *request: (200, {}, b"<html>"), {"model": "m"}, "Open Inference Protocol"),
        (lambda *request: (0, {}, b""), {"model": "m"}, "--host"),
    ]:
        with pytest.raises(SetupError, match=message):
            negotiate(http, images, **given)


@pytest.mark.parametrize(
    ("datatype", "declared", "sent"),
    [
        ("FP32", [3, 8, 8], (3, 8, 8)),
        ("UINT8", [1, 8, 8, 3], (1, 8, 8, 3)),
        ("BYTES", [-1, 1], (1, 1)),
        ("UINT8", [-1, -1], (1, len(plain("red")))),
    ],
)
def test_requests_take_the_shape_in_the_metadata(images, datatype, declared, sent):
    spec, seen = {"name": "x", "datatype": datatype, "shape": declared}, []
    negotiate(pretend({"y": np.zeros(3)}, spec, seen=seen), images[:1])
    assert (oip.DATATYPES[seen[0].dtype], seen[0].shape) == (datatype, sent)


@pytest.mark.parametrize(
    "outputs",
    [
        {"scores": np.array([[0.1, 0.7, 0.2]])},
        {"scores": np.array([0.1, 0.7, 0.2])},
        {"scores": np.array([0.1, 0.7, 0.2]).reshape(1, 3, 1, 1)},
        {"label": np.array([[b"lime"]], object)},
        {"class": np.array([1])},
        {"scores": np.array([[0.7, 0.2]]), "classes": np.array([[1, 2]])},
    ],
)
def test_answers_are_judged_only_once_the_classes_have_names(images, tmp_path, outputs):
    http = pretend(outputs)
    plan = negotiate(http, images)
    assert "--class-names" in plan.warnings[-1]
    assert {answer.correct for answer in answers(http, plan, images).values()} == {None}
    (tmp_path / "names.txt").write_text("red\r\nlime\r\nblue\r\n", "utf-16")
    plan = negotiate(http, images, class_names=str(tmp_path / "names.txt"))
    assert answers(http, plan, images) == {c: Answer("lime", c == "lime") for c in COLOURS}


@pytest.mark.parametrize(
    "outputs",
    [
        {"boxes": np.zeros((1, 9, 4)), "scores": np.zeros((1, 9))},
        {"boxes": np.zeros((1, 4)), "labels": np.zeros(1, int), "scores": np.zeros(1)},
    ],
)
def test_other_kinds_of_model_have_no_answers(images, outputs):
    plan = negotiate(pretend(outputs), images)
    assert "not a classifier" in plan.warnings[-1]
    assert set(answers(pretend(outputs), plan, images).values()) == {None}


def test_the_bundled_server_can_declare_that_its_model_is_no_classifier(colour_file, images):
    with serving(colour_file, top_k=0) as client:
        assert set(answers(client, negotiate(client, images), images).values()) == {None}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"error": "out of memory"}, "out of memory"),
        ({"outputs": []}, "no outputs"),
        ([], "not an Open Inference Protocol message"),
        ({"name": "other"}, "lacks the output 'y'"),
        ({"shape": [1, 4]}, "2 images were sent"),
        ({"data": [None] * 4}, "not numbers"),
    ],
)
def test_a_200_can_still_be_a_failure(images, reply, message):
    payloads = Payloads(negotiate(pretend({"y": np.eye(2)}), images, per_request=2), images)
    good = {"name": "y", "datatype": "FP32", "shape": [2, 2], "data": [1, 0, 0, 1]}
    if set(reply) & set(good):
        reply = {"outputs": [good | reply]}
    with pytest.raises(ValueError, match=message):
        payloads.read(payloads.next(random.Random(0)), {}, json.dumps(reply).encode())


def test_images_are_covered_evenly_whatever_the_request_size(colours, images):
    payloads, rng = Payloads(negotiate(colours, images, per_request=2), images), random.Random(1)
    sent = Counter(image.label for _ in range(30) for image in payloads.next(rng).images)
    assert sent == dict.fromkeys(COLOURS, 20)


def test_a_big_dataset_is_sampled_across_its_classes(colours, images, monkeypatch):
    monkeypatch.setattr(vision, "MEMORY_BYTES", 11 * 3 * 8 * 8 * 4)
    many = [images[0]] * 800 + [images[1]] * 200 + [images[2]]
    plan = negotiate(colours, many, preprocess="client")
    assert "Only 11 of the 1,001 images" in plan.warnings[-1]
    payloads, rng = Payloads(plan, many), random.Random(1)
    sent = Counter(payloads.next(rng).images[0].label for _ in range(11))
    assert sent == {"red": 8, "lime": 2, "blue": 1}


def test_labels_match_however_they_are_spelt():
    expected = {
        "egyptian_CAT": [1],
        "Egyptian-cat": [1],
        "carassius auratus": [0],
        "goldfish, Carassius auratus": [0],
        "n01443537": [0],
        "crane": [2, 3],
    }
    assert labels.match(expected, labels.Classes(NAMES, 5)) == (expected, [])


@pytest.mark.parametrize(
    ("given", "judged", "warning"),
    [
        (["cats", "dogs"], [], "Accuracy is not measured"),
        (["n02124075"], [], "--class-names"),
        (["car", "ship", "plane"], [], "Accuracy is not measured"),
        (["goldfish", "crane", "dogs"], ["crane", "goldfish"], "leaves their images out"),
        (["5"], [], "Accuracy is not measured"),
        (["1", "2"], ["1", "2"], "1 is 'Egyptian cat'"),
    ],
)
def test_labels_in_another_vocabulary_are_not_counted_wrong(given, judged, warning):
    right, [message] = labels.match(given, labels.Classes(NAMES, 5))
    assert list(right) == judged and warning in message


@pytest.mark.parametrize(
    "document", [["a", "b"], {"1": "b", "0": "a"}, {"id2label": {"0": "a", "1": "b"}}]
)
def test_class_names_may_be_json(tmp_path, document):
    (tmp_path / "names.json").write_text(json.dumps(document))
    assert read_names(str(tmp_path / "names.json")) == ["a", "b"]
