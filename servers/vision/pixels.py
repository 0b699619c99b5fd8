"""Encoded image in, tensor out. The server and the client share it, so their tensors agree."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from servers.protocols.oip import DTYPES, Array
from servers.vision import formats
from servers.vision.preprocess import FILTERS, Preprocess

# What undoes each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_TURNS[orientation] for orientation in (5, 6, 7, 8)]
_LETTERBOX_GREY = 114  # what YOLO is trained with


@dataclass(frozen=True)
class Placement:
    """Where an upright image lies in its tensor. Boxes are left, top, right, bottom."""

    image: tuple[int, int]  # width, height
    tensor: tuple[int, int]
    source: tuple[float, float, float, float]  # the part of the image that is used
    target: tuple[int, int, int, int]  # the part of the tensor that it fills

    def on_image(self, corners: Array) -> Array:
        """Boxes in the tensor's pixels, moved to the image's and kept inside it."""
        source, target = np.reshape(self.source, (2, 2)), np.reshape(self.target, (2, 2))
        scale = (source[1] - source[0]) / (target[1] - target[0])
        points = (corners.reshape(-1, 2) - target[0]) * scale + source[0]
        return np.asarray(points.clip(0, self.image).reshape(-1, 4), np.float32)


def place(width: int, height: int, recipe: Preprocess) -> Placement:
    """Rounds as Ultralytics does for "letterbox", and otherwise as Transformers does.

    Half a pixel matters: it can move a classifier's probability by a tenth.
    """
    high, wide = recipe.size
    source = (0.0, 0.0, float(width), float(height))
    if recipe.fit == "aspect":
        short, long = sorted((width, height))
        exact = min(high, wide * short / long)
        sides = max(1, round(exact)), _floor(exact * long / short)
        wide, high = sides if width < height else sides[::-1]
    elif recipe.fit == "letterbox":
        scale = min(wide / width, high / height)
        across, down = max(1, round(width * scale)), max(1, round(height * scale))
        x, y = (wide - across) // 2, (high - down) // 2
        return Placement((width, height), (wide, high), source, (x, y, x + across, y + down))
    elif recipe.crop:
        # As if the whole image were resized to `across` by `down`, and then its centre cut out.
        across, down = _floor(wide / recipe.crop), _floor(high / recipe.crop)
        if recipe.fit == "crop":
            scale = max(across / width, down / height)
            across, down = _floor(width * scale), _floor(height * scale)
        x, y = (across - wide) // 2, (down - high) // 2
        left, right = (side * width / across for side in (x, x + wide))
        top, bottom = (side * height / down for side in (y, y + high))
        source = (left, top, right, bottom)
    return Placement((width, height), (wide, high), source, (0, 0, wide, high))


def _floor(side: float) -> int:
    return int(round(side, 6))  # 255.9999999 is a division's error, and means 256


def to_tensor(data: bytes, recipe: Preprocess) -> Array:
    return prepare(data, recipe)[0]


def prepare(data: bytes, recipe: Preprocess) -> tuple[Array, Placement]:
    """One image's tensor, and where the image lies in it."""
    image, size = _decode(data, recipe)
    placement = place(*size, recipe)
    return _normalise(_fit(image, placement, recipe), recipe), placement


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The width and height as a viewer shows them."""
    return image.size[::-1] if _turn(image) in _SIDEWAYS else image.size


def _normalise(image: Image.Image, recipe: Preprocess) -> Array:
    pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if recipe.color == "bgr":
        pixels = pixels[::-1]
    # Channels first, because numpy is several times faster along whole planes.
    tensor = pixels.astype(np.float32, order="C")
    mean, std = (np.array(v, np.float32).reshape(-1, 1, 1) for v in (recipe.mean, recipe.std))
    tensor -= mean * recipe.divide
    tensor /= std * recipe.divide
    if recipe.layout == "nhwc":
        tensor = tensor.transpose(1, 2, 0)
    return np.ascontiguousarray(tensor, DTYPES[recipe.datatype])


def _decode(data: bytes, recipe: Preprocess) -> tuple[Image.Image, tuple[int, int]]:
    """The upright image, perhaps at a reduced scale, and its full size."""
    with formats.opened(io.BytesIO(data)) as image:
        stored = image.size
        # JPEG decodes much faster at 1/2, 1/4 or 1/8 scale. Twice the detail needed is kept.
        needed = min(recipe.size) if recipe.fit == "aspect" else max(recipe.size)
        side = round(2 * needed / (recipe.crop or 1))
        image.draft(None, (side, side))
        image.load()
        turn = _turn(image)
        upright = image if turn is None else image.transpose(turn)
        size = stored[::-1] if turn in _SIDEWAYS else stored
        return _flatten(upright, "L" if recipe.color == "grey" else "RGB"), size


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also rewrites the tags, and fails on those of some cameras."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # unreadable tags do not spoil the picture
        return None


def _flatten(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _fit(image: Image.Image, placement: Placement, recipe: Preprocess) -> Image.Image:
    left, top, right, bottom = placement.target
    # As shares, because `image` may have been decoded at a reduced scale.
    x0, y0, x1, y1 = np.divide(placement.source, placement.image * 2) * (image.size * 2)
    size = right - left, bottom - top
    fitted = image.resize(size, FILTERS.index(recipe.resample), (x0, y0, x1, y1))
    if fitted.size == placement.tensor:
        return fitted
    padded = Image.new(image.mode, placement.tensor, (_LETTERBOX_GREY,) * recipe.channels)
    padded.paste(fitted, (left, top))
    return padded
