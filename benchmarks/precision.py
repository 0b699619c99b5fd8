"""FP32 against INT8 on the default model: speed, memory, cost and agreement of answers.

    python benchmarks/precision.py

The images are seeded crops of the bundled photos, and INT8 is calibrated on other crops of them.
"""

import random
import subprocess
import tempfile
from pathlib import Path

from PIL import Image
from rig import LOADTEST

from loadtest.workload.images import bundled_images

FLAGS = "--launch onnx --dataset judged --concurrency 8 --stage-time 30s"
PRICE = "--price-per-hour 8 --currency INR --tax 18%"


def write_crops(folder, each, rng):
    folder.mkdir()
    for photo in bundled_images().images:
        with Image.open(photo.path) as whole:
            for number in range(each):
                width, height = (round(side * rng.uniform(0.6, 1)) for side in whole.size)
                left, top = (
                    rng.randint(0, whole.width - width),
                    rng.randint(0, whole.height - height),
                )
                crop = whole.crop((left, top, left + width, top + height))
                crop.save(folder / f"{Path(photo.path).stem}-{number}.jpg", quality=90)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        rng = random.Random(0)
        write_crops(Path(name, "judged"), 40, rng)
        write_crops(Path(name, "other"), 20, rng)
        for precision, more in (("fp32", []), ("int8", ["--server-args=--calibration other"])):
            flags = f"{FLAGS} {PRICE} --precision {precision} --out {precision}".split()
            subprocess.run([LOADTEST, "run", "vision", *flags, *more], cwd=name, check=True)
        subprocess.run([LOADTEST, "compare", "fp32", "int8"], cwd=name, check=False)
