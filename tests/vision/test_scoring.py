"""The pass over the whole set, for each kind of model and of label."""

import numpy as np
import PIL.Image
import pytest
from onnx import helper

from loadtest.workload import vision, vision_scoring
from loadtest.workload.images import Image, read_images
from servers.errors import SetupError
from tests.vision.helpers import COLOURS, negotiate, plain, pretend, save_model, scored, serving


def verdicts(scores):
    return [answer.correct for answer in scores.answers]


def relabelled(images, *labels):
    return [Image(image.path, label) for image, label in zip(images, labels, strict=False)]


def channel_means(tensors):
    return tensors.mean(axis=(2, 3))


@pytest.mark.parametrize("per_request", [1, 2])
def test_every_image_is_scored_once_though_the_load_holds_a_sample(
    colours, images, monkeypatch, per_request
):
    monkeypatch.setattr(vision, "MEMORY_BYTES", 1)
    listed = [*relabelled(images, "red", "lime", "RED"), images[0]]
    scores, warnings = scored(colours, listed, per_request=per_request)
    assert "Only 1 of the 4 images are sent under load" in warnings
    assert verdicts(scores) == [True, True, False] and scores.answers[2].mistaken_for == "blue"


def test_an_image_with_two_labels_is_left_out(colours, images):
    scores, warnings = scored(colours, [*images, Image(images[0].path, "blue")])
    assert verdicts(scores) == [None, True, True] and "different labels" in warnings


def test_an_image_that_gets_no_answer_is_wrong_and_named(colours, images):
    plan = negotiate(colours, images, per_request=3)

    def http(method, path, headers, body):
        return (400, {}, b"no") if plain("lime") in body else colours(method, path, headers, body)

    scores = vision_scoring.score(http, plan, images, print)
    assert verdicts(scores) == [True, False, True] and "lime.png (HTTP 400" in scores.warnings[0]


def test_a_slow_model_answers_every_labelled_image_but_few_others(colours, images, monkeypatch):
    monkeypatch.setattr(vision_scoring, "UNLABELLED_S", 0)
    assert len(scored(colours, images)[0].answers) == 3
    assert len(scored(colours, relabelled(images, None, None, None))[0].answers) == 1


@pytest.mark.parametrize("last", ["Sigmoid", "Identity"])
def test_one_score_means_two_classes(tmp_path, images, last):
    nodes = [
        helper.make_node("GlobalAveragePool", ["pixels"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["means"]),
        helper.make_node("MatMul", ["means", "weights"], ["logit"]),
        helper.make_node(last, ["logit"], ["score"]),
    ]
    # Lime's logit is 0.2, which would be the first class if it were read as a probability.
    weights = {"weights": np.array([[-1], [0.2], [0]], np.float32)}
    path = save_model(tmp_path / "m.onnx", nodes, ["n", 3, 8, 8], ["score"], weights)
    with serving(path, preprocess="mean=0,std=1") as client:
        assert verdicts(scored(client, relabelled(images, "0", "1"))[0]) == [True, True]


@pytest.mark.parametrize(("red", "lime", "kind"), [(0.2, 0.6, "probability"), (-3.0, 0.2, "logit")])
def test_one_score_from_another_server(images, red, lime, kind):
    http = pretend(lambda x: {"y": np.where(channel_means(x)[:, :1] > 0, red, lime)})
    scores, warnings = scored(http, relabelled(images, "0", "1"))
    assert verdicts(scores) == [True, True] and f"read as a {kind}" in warnings


@pytest.mark.parametrize(("where", "padding"), [("first", (1, 0)), ("last", (0, 1))])
def test_a_background_class_that_the_names_lack_is_found(images, tmp_path, where, padding):
    http = pretend(lambda x: {"y": np.pad(channel_means(x), [(0, 0), padding])})
    (tmp_path / "names.txt").write_text("\n".join(COLOURS))
    scores, warnings = scored(http, images, class_names=str(tmp_path / "names.txt"))
    assert verdicts(scores) == [True] * 3 and f"Its {where} is taken for the background" in warnings


def test_names_with_a_line_missing_from_their_middle_are_refused(images, tmp_path):
    http = pretend(lambda x: {"y": np.insert(channel_means(x), 1, 0, axis=1)})
    (tmp_path / "names.txt").write_text("\n".join(COLOURS))
    with pytest.raises(SetupError, match="3 names, but the model scores 4"):
        negotiate(http, images, class_names=str(tmp_path / "names.txt"))


@pytest.mark.parametrize("labels", ["012", "123"])
def test_numbers_may_or_may_not_count_imagenets_background(images, labels):
    http = pretend(lambda x: {"y": np.pad(channel_means(x), [(0, 0), (1, 997)])})
    assert verdicts(scored(http, relabelled(images, *labels))[0]) == [True] * 3


@pytest.mark.parametrize(
    ("header", "row", "groups"),
    [("File,Category", "red", {}), ("File,Category,Label", "warm,red", {"category": "warm"})],
)
def test_a_category_is_the_label_unless_there_is_one(images, tmp_path, header, row, groups):
    (tmp_path / "set.csv").write_text(f"{header}\nred.png,{row}\n")
    [image] = read_images(str(tmp_path / "set.csv")).images
    assert (image.label, {k.lower(): v for k, v in image.groups.items()}) == ("red", groups)


def test_the_user_can_say_that_an_output_is_an_embedding(colours, images):
    scores, warnings = scored(colours, images, embedding="logits")
    vectors = [np.frombuffer(answer.embedding, "<f4") for answer in scores.answers]
    assert sorted(int(vector.argmax()) for vector in vectors) == [0, 1, 2]
    assert verdicts(scores) == [None] * 3 and "not a classifier" in warnings
    with pytest.raises(SetupError, match=r"no numeric output 'pooled'.*logits"):
        negotiate(colours, images, embedding="pooled")


def test_an_output_named_like_an_embedding_is_one(images):
    scores, _ = scored(pretend(lambda x: {"image_features": channel_means(x)}), images)
    assert all(answer.embedding for answer in scores.answers)


def test_an_iphones_photo_is_read(colours, tmp_path):
    import pillow_heif

    pillow_heif.from_pillow(PIL.Image.new("RGB", (64, 64), "blue")).save(tmp_path / "IMG.HEIC")
    [answer] = scored(colours, read_images(str(tmp_path)).images)[0].answers
    assert answer.predicted == "blue"
