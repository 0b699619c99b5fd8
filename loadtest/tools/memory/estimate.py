"""What is left of a GPU for the KV cache, worked out as vLLM does when it starts.

    KV pool = memory × share − weights − working memory

The weights and the bytes of a token follow from the model. Working memory is an estimate: vLLM
measures it with one full step, and the constants below come from its logs on an H100.
"""

import math
from dataclasses import dataclass, replace

import msgspec

from loadtest.tools.memory.architecture import Architecture
from loadtest.tools.memory.checkpoint import Model
from loadtest.tools.memory.weights import loaded_bytes, share_of_a_gpu
from servers.simulator.cache import BLOCK_TOKENS, blocks_for

GIB = 2**30
_CUDA_BYTES = 0.25 * GIB  # CUDA's own, outside PyTorch
_NCCL_BYTES = 1.85 * GIB  # buffers between the GPUs, with tensor parallelism
_STEP_BYTES = 0.11 * GIB  # a step's buffers, whatever the model
_EXPERTS_BYTES = 0.5 * GIB  # the workspace of the fused kernels for experts
_LOGIT_BYTES = 14  # sampling holds each logit once in 16 bits, and three times in 32
# vLLM's default limits on requests and tokens in a step, from this much memory up.
_DEFAULT_LIMITS = ((160 * GIB, 1024, 16384), (70 * GIB, 1024, 8192), (0, 256, 2048))
_MOST_GPUS = 64


@dataclass(frozen=True, kw_only=True)
class Serving:
    """How the model is to be served. A limit that is None has vLLM's default."""

    gpu_bytes: float
    gpu_share: float
    gpus: int = 1
    element: int = 2  # the bytes of a weight or activation that is not quantised
    fp8_weights: bool = False
    fp8_cache: bool = False
    max_requests: int | None = None
    max_step_tokens: int | None = None
    request_tokens: int = 1  # a typical request, prompt and answer together
    longest_tokens: int = 1  # one of this length must fit


class Estimate(msgspec.Struct, frozen=True, kw_only=True):
    """Bytes are for one GPU. Tokens and requests are for the whole replica."""

    fits: bool
    weights_bytes: int
    working_bytes: int
    kv_cache_bytes: int
    kv_bytes_per_token: int
    kv_cache_tokens: int
    requests: int


def estimate(model: Model, serving: Serving) -> Estimate:
    shape = model.architecture
    total = loaded_bytes(model.weights, shape, serving.element, serving.fp8_weights)
    weights = share_of_a_gpu(total, shape, serving.gpus, serving.element)
    working = _working_bytes(shape, serving)
    pool = max(serving.gpu_bytes * serving.gpu_share - weights - working, 0)
    per_token = sum(_cached_layers(shape)) * _layer_bytes(shape, serving)
    return Estimate(
        fits=pool >= request_bytes(shape, serving, serving.longest_tokens),
        weights_bytes=round(weights),
        working_bytes=round(working),
        kv_cache_bytes=round(pool),
        kv_bytes_per_token=per_token,
        kv_cache_tokens=int(pool // (per_token * BLOCK_TOKENS)) * BLOCK_TOKENS,
        requests=int(pool // request_bytes(shape, serving, serving.request_tokens)),
    )


def fewest_gpus(model: Model, serving: Serving) -> int | None:
    """The least tensor parallelism at which it fits. Machines come with powers of two."""
    for gpus in (1 << power for power in range(_MOST_GPUS.bit_length())):
        if (
            model.architecture.splits_over(gpus)
            and estimate(model, replace(serving, gpus=gpus)).fits
        ):
            return gpus
    return None


def request_bytes(shape: Architecture, serving: Serving, tokens: int) -> int:
    """One request's cache on one GPU. A sliding layer keeps only its window."""
    full, sliding = _cached_layers(shape)
    # A window seldom starts at a block's edge, so it holds one block more.
    in_window = min(tokens, shape.window + BLOCK_TOKENS)
    blocks = full * blocks_for(tokens) + sliding * blocks_for(in_window)
    return blocks * BLOCK_TOKENS * _layer_bytes(shape, serving)


def _layer_bytes(shape: Architecture, serving: Serving) -> int:
    """One token in one layer, on one GPU. MLA's latent is whole on every GPU."""
    values = shape.latent or 2 * max(shape.kv_heads // serving.gpus, 1) * shape.head_size
    return values * (1 if serving.fp8_cache else serving.element)


def _cached_layers(shape: Architecture) -> tuple[int, int]:
    """Full and sliding layers. vLLM caches them in groups of one size, and pads the last group.

    Gemma 3 27B has 10 full and 52 sliding layers, so it pays for 10 and 60.
    """
    counts = shape.layers - shape.sliding_layers, shape.sliding_layers
    if not all(counts):
        return counts
    group = max(counts) if max(counts) < 1.25 * min(counts) else min(counts)
    full, sliding = (math.ceil(count / group) * group for count in counts)
    return full, sliding


def _working_bytes(shape: Architecture, serving: Serving) -> float:
    """A step's peak is in its widest layer or in sampling, whichever needs more."""
    requests, tokens = next(rest for least, *rest in _DEFAULT_LIMITS if serving.gpu_bytes >= least)
    requests, tokens = serving.max_requests or requests, serving.max_step_tokens or tokens
    sampling = requests * shape.vocabulary * _LOGIT_BYTES
    # A gated MLP holds two of its wide activations and their product.
    widest_layer = tokens * 3 * (shape.mlp / serving.gpus + shape.hidden) * serving.element
    hidden_states = tokens * shape.hidden * serving.element
    activations = _STEP_BYTES + hidden_states + max(sampling, widest_layer)
    extras = _EXPERTS_BYTES * (shape.experts_a_token > 0) + _NCCL_BYTES * (serving.gpus > 1)
    return activations + _CUDA_BYTES + extras
