"""Tiny detectors in each family's layout. They really find a red rectangle, wherever it is."""

import json

import numpy as np
import onnx
import onnx.parser
import PIL.Image

NAMES = ["brick", "apple"]
ANCHORS = 12

# Gives `found`, the rectangle's centre, its size and 1 if there is one, and the input's sides.
_FINDER = """
    zero = Constant <value = int64 {0}> ()
    one = Constant <value = int64 {1}> ()
    first = Constant <value = int64[1] {1}> ()
    half = Constant <value = float {0.5}> ()
    red = Gather <axis = 1> (images, zero)
    green = Gather <axis = 1> (images, one)
    redness = Sub (red, green)
    is_red = Greater (redness, half)
    mask = Cast <to = 1> (is_red)
    columns = ReduceMax <axes = [1], keepdims = 0> (mask)
    rows = ReduceMax <axes = [2], keepdims = 0> (mask)
    width = ReduceSum (columns, first)
    height = ReduceSum (rows, first)
    left_at = ArgMax <axis = 1> (columns)
    top_at = ArgMax <axis = 1> (rows)
    corner_at = Concat <axis = 1> (left_at, top_at)
    corner = Cast <to = 1> (corner_at)
    size = Concat <axis = 1> (width, height)
    reach = Mul (size, half)
    centre = Add (corner, reach)
    present = ReduceMax <axes = [1]> (rows)
    found = Concat <axis = 1> (centre, size, present)
    high = Shape <start = 2, end = 3> (images)
    wide = Shape <start = 3> (images)
    sides_at = Concat <axis = 0> (wide, high, wide, high, first)
    sides = Cast <to = 1> (sides_at)
    shares = Div (found, sides)
"""


def _save(path, outputs, metadata=None):
    """Each output is a source in `_FINDER` times a table whose first axis runs over its values."""
    lines, constants = [], []
    for name, (source, table) in outputs.items():
        lines.append(f'{name} = Einsum <equation = "bv,vij->bij"> ({source}, {name}_table)')
        constants.append(onnx.numpy_helper.from_array(table.astype(np.float32), f"{name}_table"))
    declared = ", ".join(f"float[batch, ?, ?] {name}" for name in outputs)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> '
        f"detector (float[batch, 3, h, w] images) => ({declared}) {{ {_FINDER} {' '.join(lines)} }}"
    )
    model.graph.initializer.extend(constants)
    onnx.helper.set_model_props(model, metadata or {})
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return str(path)


def yolo(folder, size="[96, 96]"):
    """As Ultralytics exports one. It sees a brick twice, and in the same place a faint apple."""
    table = np.zeros((5, 4 + len(NAMES), ANCHORS))
    for anchor, (label, score) in enumerate([(0, 0.8), (0, 0.9), (1, 0.1)]):
        table[:4, :4, anchor], table[4, 4 + label, anchor] = np.eye(4), score
    table[4, 0, 0] = 1  # the weaker brick is a pixel to the right
    metadata = {"task": "detect", "imgsz": size, "names": str(dict(enumerate(NAMES)))}
    return _save(folder / "yolo.onnx", {"output0": ("found", table)}, metadata)


def detr(folder):
    """As Transformers exports one. Its second query is surest that there is no object."""
    logits, corners = np.zeros((5, 2, len(NAMES) + 1)), np.zeros((5, 2, 4))
    logits[4], corners[:4, 0] = [[5, 0, 0], [2, 0, 5]], np.eye(4)
    outputs = {"logits": ("found", logits), "pred_boxes": ("shares", corners)}
    path = _save(folder / "detr.onnx", outputs)
    config = {"model_type": "detr", "id2label": dict(enumerate(NAMES))}
    processor = {"size": {"shortest_edge": 96, "longest_edge": 160}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return path


def scene(size, corners=None):
    image = PIL.Image.new("RGB", size, "white")
    if corners:
        image.paste("red", corners)
    return image


def coco_set(folder, scenes):
    """`scenes` are pairs of the corners that are drawn, and of those that are labelled a brick."""
    folder.mkdir(exist_ok=True)
    document = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "Brick"}]}
    for number, (drawn, labelled) in enumerate(scenes):
        scene((300, 200), drawn).save(folder / f"{number}.png")
        entry = {"id": number, "file_name": f"{number}.png", "width": 300, "height": 200}
        document["images"].append(entry)
        if labelled:
            left, top, right, bottom = labelled
            box = [left, top, right - left, bottom - top]
            document["annotations"].append({"image_id": number, "category_id": 7, "bbox": box})
    (folder / "labels.json").write_text(json.dumps(document))
    return str(folder)
