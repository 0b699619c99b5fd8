"""The life of one inference request: parse, admit, decode, batch, answer.

The event loop only parses and replies. Decoding and a detector's post-processing run in threads,
and the model in the batcher's. Anything that is the request's fault is a `Refusal`, and spoils no
other request.
"""

import asyncio
import base64
import binascii
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from servers.protocols import oip
from servers.protocols.oip import Array, Outputs, TensorSpec
from servers.vision import boxes, classes, formats, pixels
from servers.vision.batcher import Batcher
from servers.vision.metrics import Metrics
from servers.vision.model import Model
from servers.vision.options import Options
from servers.vision.pixels import Placement

ENCODED_INPUT = "encoded_image"
TOP_K_OUTPUTS = {classes.TOP_CLASS: "INT64", "top_label": "BYTES", "top_score": "FP32"}


class Refusal(Exception):
    """A request that gets an error reply."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Service:
    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.options = model, options
        self._held = 0  # images admitted and not yet answered
        self._decoders = ThreadPoolExecutor(model.threads, "decoder")
        self._batcher = Batcher(self._run, model.max_batch, options.max_wait_ms / 1000)
        self.metrics = Metrics(
            waiting=lambda: max(0, self._held - self._batcher.running),
            running=lambda: self._batcher.running,
        )
        recipe = model.recipe
        shape = recipe.shape_at(-1, -1) if recipe.fit == "aspect" else recipe.shape
        # A request has one of these two.
        self._tensor = TensorSpec(model.input.name, model.input.datatype, [-1, *shape])
        self._encoded = TensorSpec(ENCODED_INPUT, "BYTES", [-1])
        top = [TensorSpec(name, datatype, [-1, -1]) for name, datatype in TOP_K_OUTPUTS.items()]
        found = [TensorSpec(name, *form) for name, form in boxes.OUTPUTS.items()]
        self._derived = top if model.scores else found if model.family else []
        self._outputs = [*self._derived, *model.outputs]
        self._min_score = options.min_score
        if model.family and options.min_score is None:
            self._min_score = boxes.usual_min_score(model.family)

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self._batcher.close()

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.model.name,
            "platform": "onnx_onnxv1",
            "inputs": [self._encoded, self._tensor],
            "outputs": self._outputs,
            "parameters": {
                "preprocess": str(self.model.recipe),
                "classes": self.model.class_count,
                **({"min_score": self._min_score} if self.model.family else {}),
            },
            "notes": self.model.notes,
            "class_names": self.model.class_names,
        }

    async def infer(self, headers: Mapping[str, str], body: bytes) -> tuple[dict[str, str], bytes]:
        arrived = time.perf_counter()
        self._check_room(1)  # before parsing, so that refusing stays cheap under overload
        try:
            # Not in a thread: the JSON parser holds the interpreter's lock wherever it runs.
            request = oip.decode_request(headers, body)
        except ValueError as error:
            raise Refusal(400, str(error)) from None
        images = self._images(request)
        self._check_room(len(images))
        self._held += len(images)
        try:
            decode_s = time.perf_counter() - arrived
            tensors = list(images)
            placements: Sequence[Placement | None] = [None] * len(images)
            if images.dtype.hasobject:
                tensors, placements, span_s = await self._decode_all(tensors)
                decode_s += span_s
            batched = [asyncio.wrap_future(self._batcher.submit(tensor)) for tensor in tensors]
            try:
                results = await asyncio.gather(*batched)
            except Exception as error:  # the runtime's exceptions share no base class
                raise Refusal(500, f"the model failed: {error}") from None
        finally:
            self._held -= len(images)
        resumed = time.perf_counter()
        each = [result.outputs for result in results]
        derived = await self._derive(request, each, tensors, placements)
        outputs = self._answer(request, each, derived)
        reply = oip.encode_response(self.model.name, request, outputs)
        inference_s = max(r.ended for r in results) - min(r.started for r in results)
        phases = self.metrics.phases
        phases["decode"].observe(decode_s)
        phases["queue"].observe(resumed - arrived - decode_s - inference_s)
        phases["inference"].observe(inference_s)
        phases["postprocess"].observe(time.perf_counter() - resumed)
        return reply

    def _check_room(self, images: int) -> None:
        limit = self.options.max_queue
        if images > limit:
            raise Refusal(413, f"a request may have {limit} images (--max-queue), not {images}")
        if self._held + images > limit:
            raise Refusal(503, f"the queue is full ({limit} images); try again later")

    def _images(self, request: oip.Request) -> Array:
        """The request's images, one a row: encoded bytes or ready tensors."""
        known = [spec.name for spec in self._outputs]
        if unknown := [name for name in request.outputs if name not in known]:
            raise Refusal(400, f"there is no output {unknown[0]!r}; the outputs are {known}")
        if len(request.inputs) == 1:
            [(name, array)] = request.inputs.items()
            if name == self._encoded.name and array.dtype.hasobject and array.size:
                return array.ravel()
            if array.size and self._fits(name, array):
                return array
        raise Refusal(
            400,
            f"send one input with at least one image: {self._encoded.name!r} as BYTES [-1], or "
            f"{self._tensor.name!r} as {self._tensor.datatype} {self._tensor.shape}",
        )

    def _fits(self, name: str, tensors: Array) -> bool:
        spec, longest = self._tensor, max(self.model.recipe.size)
        if (name, oip.DATATYPES[tensors.dtype], tensors.ndim) != (spec.name, spec.datatype, 4):
            return False
        sides = zip(spec.shape[1:], tensors.shape[1:], strict=True)
        return all(side <= longest if wanted < 0 else side == wanted for wanted, side in sides)

    async def _decode_all(
        self, images: Sequence[bytes]
    ) -> tuple[list[Array], list[Placement], float]:
        """The tensors, their placements, and the seconds from the first start to the last end."""
        loop = asyncio.get_running_loop()
        jobs = [loop.run_in_executor(self._decoders, self._decode, *at) for at in enumerate(images)]
        try:
            tensors, placements, starts, ends = zip(*await asyncio.gather(*jobs), strict=True)
        except Refusal:
            for job in jobs:
                job.cancel()
            raise
        return list(tensors), list(placements), max(ends) - min(starts)

    def _decode(self, position: int, data: bytes) -> tuple[Array, Placement, float, float]:
        started = time.perf_counter()
        try:
            # JSON cannot carry raw bytes, and no image file is all ASCII.
            data = base64.b64decode(data) if data.isascii() else data
            return *pixels.prepare(data, self.model.recipe), started, time.perf_counter()
        except binascii.Error:
            raise Refusal(400, f"image {position}: it is neither an image nor base64") from None
        except formats.BadImage as error:
            status = 413 if isinstance(error, formats.OversizedImage) else 400
            raise Refusal(status, f"image {position}: {error}") from None

    def _run(self, images: Sequence[Array]) -> list[Outputs]:
        results = self.model.run_each(images)
        self.metrics.batch_size.observe(len(images))
        return results

    async def _derive(
        self,
        request: oip.Request,
        each: list[Outputs],
        tensors: Sequence[Array],
        placements: Sequence[Placement | None],
    ) -> Outputs:
        """The best classes or the boxes, unless only the model's own outputs are asked for."""
        if request.outputs and not any(spec.name in request.outputs for spec in self._derived):
            return {}
        if scores := self.model.scores:
            return self._top_k(np.stack([outputs[scores].ravel() for outputs in each]))
        if not (family := self.model.family):
            return {}
        min_score = self._min_score if request.min_score is None else request.min_score

        def find(outputs: Outputs, tensor: Array, placement: Placement | None) -> boxes.Boxes:
            size = self.model.recipe.size_of(tensor.shape)
            found = boxes.decode(family, outputs, size, min_score or 0)
            return replace(found, corners=placement.on_image(found.corners)) if placement else found

        # In a thread, because a crowded image's suppression would hold up every other request.
        try:
            found = await asyncio.to_thread(list, map(find, each, tensors, placements))
        except ValueError as error:
            raise Refusal(500, f"{error}; check the input and precision") from None
        return boxes.to_outputs(found, self.model.class_names)

    def _answer(self, request: oip.Request, each: list[Outputs], derived: Outputs) -> Outputs:
        usual = list(derived or each[0])
        if (scores := self.model.scores) and each[0][scores].size == 1:
            usual.append(scores)  # a single number may be no class's score at all

        def joined(name: str) -> Array:
            return np.concatenate([one[name] for one in each]) if each[1:] else each[0][name]

        try:
            return {n: derived[n] if n in derived else joined(n) for n in request.outputs or usual}
        except ValueError:
            raise Refusal(
                400, "these images' outputs differ in shape; send one a request"
            ) from None

    def _top_k(self, scores: Array) -> Outputs:
        if not np.isfinite(scores.max(axis=1)).all():
            raise Refusal(500, "the model's scores are not finite; check the input and precision")
        if scores.shape[1] == 1:
            squashed = self.model.scores in self.model.summary.squashed
            scores = classes.two_scores(scores, probability=squashed)
        best, probabilities = classes.top_k(scores, self.options.top_k)
        names = self.model.class_names
        labels = [[(names[i] if names else str(i)).encode() for i in row] for row in best.tolist()]
        arrays = (best, np.array(labels, object), probabilities)
        return dict(zip(TOP_K_OUTPUTS, arrays, strict=True))
