"""Encoded image in, tensor out. The server and the client share it, so their tensors agree."""

import io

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


def to_tensor(data: bytes, recipe: Preprocess) -> Array:
    """One image's tensor, of shape `recipe.shape`."""
    pixels = np.atleast_3d(np.asarray(_fit(_decode(data, recipe), recipe))).transpose(2, 0, 1)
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


def _decode(data: bytes, recipe: Preprocess) -> Image.Image:
    with formats.opened(io.BytesIO(data)) as image:
        # JPEG decodes much faster at 1/2, 1/4 or 1/8 scale. Twice the detail needed is kept.
        side = round(2 * max(recipe.size) / (recipe.crop or 1))
        image.draft(None, (side, side))
        image.load()
        return _flatten(_upright(image), "L" if recipe.color == "grey" else "RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the tags, and fails on those of some cameras."""
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # unreadable tags do not spoil the picture
        return image
    return image if turn is None else image.transpose(turn)


def _flatten(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _fit(image: Image.Image, recipe: Preprocess) -> Image.Image:
    height, width = recipe.size
    box = None
    if recipe.crop:
        scale = recipe.crop * min(image.width / width, image.height / height)
        left = max(0.0, (image.width - width * scale) / 2)
        top = max(0.0, (image.height - height * scale) / 2)
        box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), FILTERS.index(recipe.resample), box)
