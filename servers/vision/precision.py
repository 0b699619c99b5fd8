"""Which file to load for the precision asked for, converting the model where that is needed."""

import os
import platform
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from servers.errors import SetupError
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
    calibration: str | None = None  # what INT8 was calibrated on, in words
    calibrated_on: Sequence[str] = ()  # and those images' digests


def choose(
    path: Path, summary: Summary, fingerprint: str, recipe: Preprocess, options: Options
) -> Chosen:
    wanted = options.precision or summary.precision
    check(summary.precision, wanted, options.provider)
    calibration, images = None, []
    if (summary.precision, wanted) == ("fp32", "int8"):
        images = _calibration_images(Path(options.calibration or PHOTOS))
        calibration = _in_words(images)
        _say(f"INT8 is calibrated on {calibration}.")
        path = _int8_file(path, fingerprint, summary, recipe, options.provider, images)
    # TensorRT converts to FP16 as it builds.
    elif (summary.precision, wanted) == ("fp32", "fp16") and options.provider != "tensorrt":
        target = cache.folder("fp16", (fingerprint, onnxruntime.__version__))
        path = cache.made(target, "servers.vision.graph:to_fp16", path) / MODEL_FILE
    else:
        return Chosen(path, fingerprint, wanted)
    return Chosen(
        path, cache.fingerprint([path]), wanted, calibration, [*map(content_digest, images)]
    )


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
    if (wanted, provider) == ("fp16", "cpu"):
        _say("Most CPUs compute FP16 models in FP32: this shows FP16's answers, not its speed.")


def _in_words(images: list[Path]) -> str:
    if all(image.resolve().parent == PHOTOS.resolve() for image in images):
        return f"the {len(images)} bundled photos"
    return f"{len(images)} images from {Path(os.path.commonpath(i.parent for i in images)).name}/"


def _int8_file(
    path: Path,
    fingerprint: str,
    summary: Summary,
    recipe: Preprocess,
    provider: str,
    images: list[Path],
) -> Path:
    tensorrt = provider == "tensorrt"
    options = (tensorrt, not tensorrt and _int8_sums_saturate())
    files = [(str(image), image.stat().st_size, image.stat().st_mtime_ns) for image in images]
    key = (fingerprint, str(recipe), files, options, onnxruntime.__version__)
    task = "servers.vision.graph:to_int8"
    kept = cache.made(cache.folder("int8", key), task, path, summary, recipe, images, *options)
    return kept / MODEL_FILE


def _calibration_images(where: Path) -> list[Path]:
    """A seeded sample of a folder's images, or of those that a text file lists."""
    try:
        if where.is_dir():
            listed = [path for path in where.rglob("*") if path.suffix.lower() in SUFFIXES]
        else:
            lines = where.read_bytes().splitlines()
            listed = [where.parent / os.fsdecode(line) for line in lines]
        images = sorted({path.absolute() for path in listed if path.is_file()})
    except OSError as error:
        raise SetupError(f"Cannot read --calibration {where}: {error.strerror}.") from None
    if not images:
        raise SetupError(
            f"--calibration {where} has no images. Give a folder, or a file with one path a line."
        )
    return random.Random(0).sample(images, min(len(images), CALIBRATION_IMAGES))


def _int8_sums_saturate() -> bool:
    """On x86 without VNNI, sums of 8-bit products overflow unless the weights keep to 7 bits."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    processor = Path("/proc/cpuinfo")
    return not (processor.exists() and "vnni" in processor.read_text())


def _say(text: str) -> None:
    print(text, file=sys.stderr)
