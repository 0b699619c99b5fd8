"""The recipe by which an image becomes a tensor, and `--preprocess`, its written form."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from servers.errors import SetupError

Settings = dict[str, Any]

# In the order of Pillow's filter numbers, which Hugging Face configs use.
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
PIXEL_DATATYPES = ("FP32", "FP16", "FP64", "UINT8")
LARGEST_SIDE = 8192


class Preprocess(msgspec.Struct, frozen=True, kw_only=True):
    """A complete recipe. The defaults are the usual ones for ImageNet."""

    size: tuple[int, int] = (224, 224)  # height, width
    # "crop" cuts out the tensor's shape, "stretch" changes the aspect, and "letterbox" pads. With
    # "aspect" each image keeps its shape, and `size` is its short side and the most for its long.
    fit: str = "crop"
    crop: float | None = 0.875  # the share kept at the centre; None stretches the whole image
    resample: str = "bilinear"
    color: str = "rgb"
    divide: float = 255.0
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    layout: str = "nchw"
    datatype: str = "FP32"

    @property
    def channels(self) -> int:
        return 1 if self.color == "grey" else 3

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image's tensor; the largest, where images keep their aspect."""
        return self.shape_at(*self.size)

    def shape_at(self, height: int, width: int) -> tuple[int, ...]:
        first = self.layout == "nchw"
        return (self.channels, height, width) if first else (height, width, self.channels)

    def size_of(self, tensor_shape: Sequence[int]) -> tuple[int, int]:
        """The height and width of one image's tensor."""
        first, middle, last = tensor_shape
        return (middle, last) if self.layout == "nchw" else (first, middle)

    @property
    def resolution(self) -> str:
        """In words."""
        if self.fit == "aspect":
            return "short side {}, long side up to {}".format(*self.size)
        return "{}x{}".format(*self.size)

    def __str__(self) -> str:
        """The recipe in the syntax that `parse` reads."""
        return (
            f"size={self.size[0]}x{self.size[1]},crop={self.crop or 'none'},"
            f"resample={self.resample},color={self.color},divide={self.divide},"
            f"mean={':'.join(map(str, self.mean))},std={':'.join(map(str, self.std))},"
            f"layout={self.layout},datatype={self.datatype}"
        ) + ("" if self.fit == "crop" else f",fit={self.fit}")


def _number(text: str, above: float = -math.inf, at_most: float = 1e9) -> float:
    if not above < float(text) <= at_most:
        raise ValueError
    return float(text)


def _per_channel(text: str, above: float = -math.inf) -> tuple[float, ...]:
    values = tuple(_number(part, above) for part in text.split(":"))
    if len(values) not in (1, 3):
        raise ValueError
    return values


def read_size(text: str) -> tuple[int, int]:
    height, width = map(int, text.lower().split("x") if "x" in text.lower() else (text, text))
    if not (0 < height <= LARGEST_SIDE and 0 < width <= LARGEST_SIDE):
        raise ValueError(f"a side is 1 to {LARGEST_SIDE} pixels")
    return height, width


def _one_of(*choices: str) -> tuple[Callable[[str], Any], str]:
    lowered = [choice.lower() for choice in choices]
    return lambda text: choices[lowered.index(text.lower())], " or ".join(choices)


# For each key, its reader and what that accepts.
_KEYS: dict[str, tuple[Callable[[str], Any], str]] = {
    "size": (read_size, "224, or height x width such as 480x640"),
    "fit": _one_of("crop", "stretch", "letterbox", "aspect"),
    "crop": (lambda text: None if text == "none" else _number(text, 0.1, 1), "0.1 to 1, or none"),
    "resample": _one_of(*FILTERS),
    "color": _one_of("rgb", "bgr", "grey"),
    "divide": (lambda text: _number(text, 0), "a positive number"),
    "mean": (_per_channel, "one number, or three such as 0.485:0.456:0.406"),
    "std": (lambda text: _per_channel(text, 0), "one or three positive numbers, joined by colons"),
    "layout": _one_of("nchw", "nhwc"),
    "datatype": _one_of(*PIXEL_DATATYPES, "BYTES"),
    "input": (str, "the input's name"),
}


def parse(text: str | None) -> Settings:
    """Read `key=value,key=value`. The bare word `client` is a setting too."""
    settings: Settings = {}
    for item in filter(None, map(str.strip, (text or "").split(","))):
        key, _, value = map(str.strip, item.partition("="))
        if item == "client":
            settings[item] = True
            continue
        if key not in _KEYS or not value:
            raise SetupError(
                f"--preprocess: cannot read {item!r}. Write key=value pairs such as "
                f"size=224,mean=0.5:0.5:0.5; the keys are {', '.join(_KEYS)}."
            )
        read, accepted = _KEYS[key]
        try:
            settings[key] = read(value)
        except ValueError:
            raise SetupError(f"--preprocess: {key} takes {accepted}, not {value!r}.") from None
    return settings


def resolve(shape: Sequence[int], datatype: str, config: Settings, flag: Settings) -> Preprocess:
    """The recipe for an input of this shape: the flag over the model's config over the defaults."""
    if len(shape) not in (3, 4) or datatype not in PIXEL_DATATYPES:
        raise SetupError(
            f"The model's input, {datatype} {list(shape)}, is not an image. Choose a model "
            f"that takes [batch, channels, height, width] as {' or '.join(PIXEL_DATATYPES)}."
        )
    first, middle, last = shape[-3:]
    fixed: Settings = {"datatype": datatype}
    if first in (1, 3) or last in (1, 3):
        fixed["layout"] = "nchw" if first in (1, 3) else "nhwc"
    channels_last = (flag | fixed).get("layout") == "nhwc"
    channels, size = (last, (first, middle)) if channels_last else (first, (middle, last))
    if min(size) > 0:
        fixed["size"] = size
    if channels == 1:
        fixed["color"] = "grey"
    chosen = {key: flag[key] for key in Preprocess.__struct_fields__ if key in flag}
    if "crop" in chosen and config.get("fit") in ("letterbox", "aspect"):
        chosen.setdefault("fit", "crop")  # those two ignore a crop
    settings = config | fixed | chosen
    if settings.get("fit") == "aspect":
        settings |= _aspect(config.get("size"), settings.get("size"), "size" in fixed)
    if datatype == "UINT8":  # such a model normalises for itself
        settings |= {"divide": 1.0, "mean": (0.0,), "std": (1.0,)} | chosen
    elif settings.get("color") == "grey":
        settings = {"mean": (0.0,), "std": (1.0,)} | settings
    recipe = Preprocess(**settings)
    fits = all(want in (-1, have) for want, have in zip(shape[-3:], recipe.shape, strict=True))
    if not fits or recipe.datatype != datatype:
        raise SetupError(
            f"The model takes {datatype} {list(shape)}, but pre-processing gives "
            f"{recipe.datatype} {list(recipe.shape)} an image. Change --resolution or --preprocess "
            "to match."
        )
    if max(len(recipe.mean), len(recipe.std)) > recipe.channels:
        raise SetupError("A grey image has one channel: give --preprocess one mean and one std.")
    return recipe


def _aspect(
    usual: tuple[int, int] | None, size: tuple[int, int] | None, input_is_fixed: bool
) -> Settings:
    """Changes to a recipe whose images keep their aspect."""
    if input_is_fixed:
        return {"fit": "letterbox"}
    if usual and size and size[0] == size[1]:  # one side was given, and the long one follows it
        return {"size": (size[0], round(size[0] * max(usual) / min(usual)))}
    return {"size": (min(size), max(size))} if size else {}
