"""Models exported by name. It needs the export extra, so only .ci/export.sh names this file."""

import json

import numpy as np
import PIL.Image
import pytest
import timm
import torch
import transformers

from servers.adapters.onnx import ADAPTER
from servers.vision import cache, source
from tests.running import SHORT, run
from tests.vision.helpers import PHOTOS, serving

CAT = PHOTOS / "cat.jpg"


def original(loader, name):
    """The makers' own processor, and the model's outputs for the cat."""
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    with torch.no_grad():
        inputs = processor(PIL.Image.open(CAT), return_tensors="pt")
        return processor, loader.from_pretrained(name)(**inputs)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_classifier_runs_by_name_and_scores_as_in_transformers(name, tmp_path):
    result = run(f"loadtest run vision --model {name} -u 1 {SHORT}", tmp_path)
    assert result.stage["requests"]["ok"] and result.stage["accuracy"]["graded"] == 3
    chances = original(transformers.AutoModelForImageClassification, name)[1].logits.softmax(1)[0]
    cache.misses.clear()
    with serving(name, max_batch=1) as client:
        _, reply = client.send(CAT.read_bytes())
    assert not cache.misses
    np.testing.assert_allclose(reply["top_score"][0], chances[reply["top_class"][0].tolist()], 0.05)
    assert reply["top_class"][0, 0] == chances.argmax()


def test_a_backbone_gives_the_embedding_of_transformers(tmp_path):
    name = "facebook/dinov2-small"
    folder = run(f"loadtest run vision --model {name} -u 1 {SHORT}", tmp_path).folder
    assert all("embedding" in json.loads(line) for line in (folder / "answers.jsonl").open())
    expected = original(transformers.AutoModel, name)[1].pooler_output
    with serving(name, max_batch=1) as client:
        found = torch.tensor(client.send(CAT.read_bytes())[1]["pooler_output"])
    assert torch.cosine_similarity(found, expected) > 0.99


def test_detr_finds_the_cat_in_the_box_of_transformers():
    name = "facebook/detr-resnet-50"
    processor, outputs = original(transformers.AutoModelForObjectDetection, name)
    size = PIL.Image.open(CAT).size[::-1]
    [expected] = processor.post_process_object_detection(outputs, 0.5, [size])
    with serving(name) as client:
        _, reply = client.send(CAT.read_bytes())
        resolution = ADAPTER.describe(client.get, name).settings["resolution"]
    assert resolution == "short side 800, long side up to 1333"
    assert (reply["box_label"][0, 0], reply["box_count"][0]) == (b"cat", len(expected["boxes"]))
    cat = expected["scores"].argmax()
    np.testing.assert_allclose(reply["box"][0, 0], expected["boxes"][cat], atol=0.5)
    assert reply["box_score"][0, 0] == pytest.approx(expected["scores"][cat].item(), abs=0.005)


def test_a_timm_folder_is_exported_again_when_its_weights_change(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    for favourite in (0, 2):
        model.fc.bias.data = 100 * torch.eye(3)[favourite]
        timm.models._hub.save_for_hf(model, str(tmp_path), safe_serialization=True)
        with serving(str(source.find(str(tmp_path)).path), max_batch=1) as client:
            assert client.send(CAT.read_bytes())[1]["top_class"][0, 0] == favourite
