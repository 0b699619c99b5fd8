"""How an image becomes a tensor: the `--preprocess` syntax, models' configs, and their merging."""

import math
from collections.abc import Callable, Mapping, Sequence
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
    crop: float | None = 0.875  # the share of the short side kept; None stretches the whole image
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
        """Of one image's tensor."""
        return (self.channels, *self.size) if self.layout == "nchw" else (*self.size, self.channels)

    def __str__(self) -> str:
        """The recipe in the syntax that `parse` reads."""
        return (
            f"size={self.size[0]}x{self.size[1]},crop={self.crop or 'none'},"
            f"resample={self.resample},color={self.color},divide={self.divide},"
            f"mean={':'.join(map(str, self.mean))},std={':'.join(map(str, self.std))},"
            f"layout={self.layout},datatype={self.datatype}"
        )


def _number(text: str, above: float = -math.inf, at_most: float = 1e9) -> float:
    if not above < float(text) <= at_most:
        raise ValueError
    return float(text)


def _per_channel(text: str, above: float = -math.inf) -> tuple[float, ...]:
    values = tuple(_number(part, above) for part in text.split(":"))
    if len(values) not in (1, 3):
        raise ValueError
    return values


def _size(text: str) -> tuple[int, int]:
    height, width = map(int, text.lower().split("x") if "x" in text.lower() else (text, text))
    if not (0 < height <= LARGEST_SIDE and 0 < width <= LARGEST_SIDE):
        raise ValueError
    return height, width


def _one_of(*choices: str) -> tuple[Callable[[str], Any], str]:
    lowered = [choice.lower() for choice in choices]
    return lambda text: choices[lowered.index(text.lower())], " or ".join(choices)


# For each key, its reader and what that accepts.
_KEYS: dict[str, tuple[Callable[[str], Any], str]] = {
    "size": (_size, "224, or height x width such as 480x640"),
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


def from_configs(config: Mapping[str, Any], processor: Mapping[str, Any]) -> Settings:
    """What timm's config.json or Transformers' preprocessor_config.json prescribes."""
    try:
        found = _transformers(processor) if processor else _timm(config.get("pretrained_cfg"))
        return parse(",".join(f"{key}={value}" for key, value in found.items()))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SetupError) as e:
        raise SetupError(
            f"Cannot read the pre-processing in the config beside the model ({e!r}). "
            "Move the config away and give --preprocess."
        ) from None


def _joined(values: Any) -> str:
    return ":".join(map(str, values)) if isinstance(values, list) else str(values)


def _timm(config: Mapping[str, Any] | None) -> Settings:
    if not config:
        return {}
    _, height, width = config["input_size"]
    return {
        "size": f"{height}x{width}",
        "crop": "none" if config.get("crop_mode") == "squash" else config.get("crop_pct", 0.875),
        "resample": config.get("interpolation", "bicubic"),
        "mean": _joined(config["mean"]),
        "std": _joined(config["std"]),
    }


def _sides(size: Any) -> tuple[int, int]:
    if not isinstance(size, dict):
        return size, size
    return (size["height"], size["width"]) if "height" in size else _sides(size["shortest_edge"])


def _transformers(config: Mapping[str, Any]) -> Settings:
    height, width = _sides(config.get("size", 224))
    # ConvNeXt's processor, which ResNets share, stops cropping at 384 pixels.
    crop = config.get("crop_pct") if height < 384 else None
    if config.get("do_center_crop") and config.get("crop_size"):
        resized, (height, width) = height, _sides(config["crop_size"])
        crop = min(1, height / resized)
    normalise = config.get("do_normalize", True)
    rescale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    return {
        "size": f"{height}x{width}",
        "crop": crop or "none",
        "resample": FILTERS[config.get("resample", 2)],
        "color": "bgr" if config.get("do_flip_channel_order") else "rgb",
        "divide": round(1 / rescale, 6),
        "mean": _joined(config.get("image_mean", 0)) if normalise else 0,
        "std": _joined(config.get("image_std", 1)) if normalise else 1,
    }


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
    settings = config | fixed | chosen
    if datatype == "UINT8":  # such a model normalises for itself
        settings |= {"divide": 1.0, "mean": (0.0,), "std": (1.0,)} | chosen
    elif settings.get("color") == "grey":
        settings = {"mean": (0.0,), "std": (1.0,)} | settings
    recipe = Preprocess(**settings)
    fits = all(want in (-1, have) for want, have in zip(shape[-3:], recipe.shape, strict=True))
    if not fits or recipe.datatype != datatype:
        raise SetupError(
            f"The model takes {datatype} {list(shape)}, but pre-processing gives "
            f"{recipe.datatype} {list(recipe.shape)} an image. Change --preprocess to match."
        )
    if max(len(recipe.mean), len(recipe.std)) > recipe.channels:
        raise SetupError("A grey image has one channel: give --preprocess one mean and one std.")
    return recipe
