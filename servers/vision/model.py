"""A model loaded, warmed and ready for batches. This module knows nothing of HTTP."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from servers.errors import SetupError
from servers.protocols.oip import DATATYPES, DTYPES, Array, Outputs, TensorSpec
from servers.vision import cache, classes, precision, preprocess, providers, source
from servers.vision.options import Options


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    path: Path
    session: Any
    provider: str
    precision: str
    input: TensorSpec
    recipe: preprocess.Preprocess
    max_batch: int
    outputs: Sequence[TensorSpec] = ()
    scores: str | None = None  # the output with class scores, in a classifier
    class_count: int = 0
    class_names: Sequence[str] = ()

    def run(self, images: Sequence[Array]) -> Outputs:
        """The outputs of one batch, which is padded when the model's batch size is fixed."""
        padding = [images[0]] * (fixed_batch(self.input) - len(images))
        batch = np.stack([*images, *padding]) if len(self.input.shape) == 4 else images[0]
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, {self.input.name: batch}), strict=True))

    def run_each(self, images: Sequence[Array]) -> list[Outputs]:
        """One batch, with its outputs dealt back to the images."""
        outputs = self.run(images)
        if self.max_batch == 1 and fixed_batch(self.input) <= 1:
            return [outputs]  # whole, since a detector's may have no batch dimension
        return [{n: a[row : row + 1] for n, a in outputs.items()} for row in range(len(images))]


def fixed_batch(spec: TensorSpec) -> int:
    """The only batch size that the input takes; 0 when it takes any."""
    return max(0, spec.shape[0]) if len(spec.shape) == 4 else 1


def usable_cores() -> int:
    """The runtime counts the machine's cores, even in a container allowed just a few."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))


def load(options: Options) -> Model:
    flag = preprocess.parse(options.preprocess)
    if flag.keys() & {"client", "input"}:
        raise SetupError("--preprocess: client and input are for the scenario, not the server.")
    own_names = classes.read_names(options.class_names) if options.class_names else None
    providers.check_installed(options.provider)
    found = source.find(options.model)
    try:
        fingerprint = cache.fingerprint(found.path)
    except OSError as error:
        raise SetupError(f"Cannot read the model: {error}.") from None
    summary = precision.summarise(found.path, fingerprint)
    spec, wanted = summary.input, options.precision or summary.precision
    config = preprocess.from_configs(found.config, found.processor_config)
    recipe = preprocess.resolve(spec.shape, spec.datatype, config, flag)
    if not config and not flag:
        print("The model has no config, so --preprocess is at its defaults.", file=sys.stderr)

    precision.check(summary.precision, wanted, options.provider)
    path = found.path
    if (summary.precision, wanted) == ("fp32", "int8"):
        path = precision.int8_file(
            path, fingerprint, spec, recipe, options.provider, options.calibration
        )
    elif (summary.precision, wanted) == ("fp32", "fp16") and options.provider != "tensorrt":
        path = precision.fp16_file(path, fingerprint)  # TensorRT converts as it builds

    max_batch = fixed_batch(spec) or options.max_batch
    has_batch = len(spec.shape) == 4
    engine = providers.Engine(
        fingerprint=fingerprint if path == found.path else cache.fingerprint(path),
        precision=wanted,
        input_name=spec.name,
        smallest_shape=(fixed_batch(spec) or 1, *recipe.shape) if has_batch else recipe.shape,
        largest_shape=(max_batch, *recipe.shape) if has_batch else recipe.shape,
    )
    threads = options.threads or usable_cores()
    model = Model(
        name=found.name,
        path=path,
        session=providers.open_session(path, options.provider, engine, threads),
        provider=options.provider,
        precision=wanted,
        input=spec,
        recipe=recipe,
        max_batch=max_batch,
    )
    model, sample = _warm(model)
    scores = classes.scores_output(sample, 1) if options.top_k else None
    count = sample[scores].size if scores else 0
    if own_names and len(own_names) != count:
        raise SetupError(
            f"--class-names has {len(own_names)} names, but the model scores {count} classes. "
            "Give one name a class, in the model's order."
        )
    names = own_names or classes.names_in(found.config)
    names = names if len(names) == count else []
    return replace(model, scores=scores, class_count=count, class_names=names)


def _warm(model: Model) -> tuple[Model, Outputs]:
    """Run every batch size once, so that no request pays for a first time; learn the outputs."""
    blank = np.zeros(model.recipe.shape, DTYPES[model.recipe.datatype])
    fixed = fixed_batch(model.input)
    if not fixed and model.max_batch > 1 and not _takes_batches(model, blank):
        print("The model cannot batch, so images run one at a time.", file=sys.stderr)
        model = replace(model, max_batch=1)
    # Largest first, so that the smaller batches reuse its memory.
    for size in [fixed] if fixed else range(model.max_batch, 0, -1):
        try:
            outputs = model.run([blank] * size)
        except Exception as error:  # the runtime's exceptions share no base class
            raise SetupError(
                f"The model fails on a batch of {size} at {list(blank.shape)}: {error} "
                "Check the size in --preprocess, or lower --max-batch."
            ) from None
    if not all(isinstance(array, np.ndarray) and array.dtype != "O" for array in outputs.values()):
        raise SetupError("The model has outputs that are not numeric tensors. Export it without.")
    if fixed > 1 and not _row_an_image(outputs, fixed):
        raise SetupError(
            f"The model takes {fixed} images at once, but its outputs have no row an image. "
            "Export it with a batch size of 1."
        )
    declared = {output.name: output.shape for output in model.session.get_outputs()}
    specs = []
    for name, array in outputs.items():
        shape = [side if isinstance(side, int) else -1 for side in declared[name]]
        specs.append(TensorSpec(name, DATATYPES[array.dtype], [-1, *shape[1:]]))
    return replace(model, outputs=specs), model.run_each([blank])[0]


def _takes_batches(model: Model, blank: Array) -> bool:
    """Exports often declare a batch dimension that a reshape inside them does not honour."""
    try:
        return _row_an_image(model.run([blank] * 2), 2)
    except Exception:
        return False


def _row_an_image(outputs: Outputs, images: int) -> bool:
    return all(getattr(array, "shape", ())[:1] == (images,) for array in outputs.values())
