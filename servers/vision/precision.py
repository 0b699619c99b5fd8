"""Which file to load for the precision asked for, converting the model where that is needed."""

import os
import platform
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime

from servers.errors import SetupError, or_else
from servers.vision import cache
from servers.vision.formats import SUFFIXES, content_digest
from servers.vision.options import Options
from servers.vision.preprocess import Preprocess
from servers.vision.summary import Summary

MODEL_FILE = "model.onnx"
PHOTOS = Path(__file__).with_name("photos")
CALIBRATION_IMAGES = 200  # more change the ranges little, and each costs a run of the model


@dataclass(frozen=True)
class Chosen:
    """The file to load."""

    path: Path
    fingerprint: str
    precision: str
    # For `GET /v2`: the images that INT8 was calibrated on, in words and as digests.
    calibration: Mapping[str, str] = field(default_factory=dict)


def choose(
    path: Path, summary: Summary, fingerprint: str, recipe: Preprocess, options: Options
) -> Chosen:
    wanted, tensorrt = options.precision or summary.precision, options.provider == "tensorrt"
    check(summary.precision, wanted, options.provider)
    # TensorRT converts to FP16 as it builds.
    if wanted == summary.precision or (wanted == "fp16" and tensorrt):
        return Chosen(path, fingerprint, wanted)
    if wanted == "fp16":
        target = cache.folder("fp16", (fingerprint, onnxruntime.__version__))
        path = cache.made(target, "servers.vision.graph:to_fp16", path) / MODEL_FILE
        return Chosen(path, cache.fingerprint([path]), wanted)

    images = _calibration_images(Path(options.calibration or PHOTOS))
    words, digests = _in_words(images), " ".join(map(content_digest, images))
    print(f"INT8 is calibrated on {words}.", file=sys.stderr)
    how = (tensorrt, not tensorrt and _int8_sums_saturate())
    target = cache.folder("int8", (fingerprint, str(recipe), digests, how, onnxruntime.__version__))
    task = "servers.vision.graph:to_int8"
    path = cache.made(target, task, path, summary, recipe, images, *how) / MODEL_FILE
    calibration = {"calibration": words, "calibrated_on": digests}
    return Chosen(path, cache.fingerprint([path]), wanted, calibration)


def check(stored: str, wanted: str, provider: str) -> None:
    """Refuse a run whose figures would bear the name of a precision that was not used."""
    if stored not in (wanted, "fp32"):
        raise SetupError(
            f"The model is already {stored} and cannot become {wanted}. "
            "Leave out --precision, or give the FP32 model."
        )
    if (wanted, provider) == ("int8", "cuda"):
        raise SetupError(
            "The CUDA provider only imitates INT8 in floating point. "
            "Use --provider tensorrt, or --precision fp16."
        )


def _in_words(images: list[Path]) -> str:
    if all(image.resolve().parent == PHOTOS.resolve() for image in images):
        return f"the {len(images)} bundled photos"
    return f"{len(images)} images from {Path(os.path.commonpath(i.parent for i in images)).name}/"


def _calibration_images(where: Path) -> list[Path]:
    """A seeded sample of a folder's images, or of those that a text file lists."""
    cure = "Give a folder, or a file with one path a line."
    with or_else(f"Cannot read --calibration {where}", cure, OSError):
        if where.is_dir():
            listed = [path for path in where.rglob("*") if path.suffix.lower() in SUFFIXES]
        else:
            lines = where.read_bytes().splitlines()
            listed = [where.parent / os.fsdecode(line) for line in lines]
        images = sorted({path.absolute() for path in listed if path.is_file()})
    if not images:
        raise SetupError(f"--calibration {where} has no images. {cure}")
    return random.Random(0).sample(images, min(len(images), CALIBRATION_IMAGES))


def _int8_sums_saturate() -> bool:
    """On x86 without VNNI, sums of 8-bit products overflow unless the weights keep to 7 bits."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    processor = Path("/proc/cpuinfo")
    return not (processor.exists() and "vnni" in processor.read_text())
