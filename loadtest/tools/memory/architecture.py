"""The shape of a model, from its config.json.

Only the families listed here are read. A config alone does not show that a model keeps a state in
place of a cache, or shares its cache between layers, so any other is refused by name.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from loadtest.files.problems import shown
from servers.errors import SetupError

_Size = Annotated[int, msgspec.Meta(ge=1, le=10**8)]
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
# Gemma 3's published configs leave out every value that is Transformers' default.
_GEMMA_3 = _GEMMA | {
    "sliding_window_pattern": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
}
_QWEN = {"use_sliding_window": False}

# By a class's name without its ending, or a model_type without its underscores. The values are
# what the family assumes where its config is silent.
FAMILIES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("llama", "mistral", "ministral", "mixtral", "phi", "phi3", "phimoe")},
    **{name: {} for name in ("granite", "granitemoe", "olmo", "olmo2", "olmo3", "olmoe")},
    **{name: {} for name in ("glm", "glm4", "glm4moe", "internlm2", "internlm3", "smollm3")},
    **{name: {} for name in ("deepseek", "deepseekv2", "deepseekv3", "gptoss", "gptneox")},
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe"), _QWEN),
    "starcoder2": {"tie_word_embeddings": True},
    "cohere": {"tie_word_embeddings": True},
    "cohere2": {"tie_word_embeddings": True, "sliding_window_pattern": 4},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3": _GEMMA_3,
    "gemma3text": _GEMMA_3,
    "mistral3": {},
}


class _Config(msgspec.Struct, kw_only=True):
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=10_000)]
    hidden_size: _Size
    num_attention_heads: _Size
    vocab_size: _Size
    intermediate_size: _Size | None = None
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size | None = None
    tie_word_embeddings: bool = False
    num_experts_per_tok: int = 0
    kv_lora_rank: _Size | None = None
    q_lora_rank: int = 0
    qk_rope_head_dim: int = 0
    sliding_window: int = 0
    use_sliding_window: bool = True
    sliding_window_pattern: _Size | None = None  # every Nth layer sees the whole context
    max_window_layers: int = 0  # so do this many layers at the start
    layer_types: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    layers: int
    hidden: int
    mlp: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int
    latent: int | None  # with MLA, the values that a layer caches for a token, whatever the heads
    query_latent: int
    sliding_layers: int
    window: int
    context: int | None
    tied: bool  # the output layer is the embedding table, so it is loaded once
    experts: bool
    sees_images: bool
    stored_dtype: str | None
    quantisation: str | None

    def splits_over(self, gpus: int) -> bool:
        """Tensor parallelism deals out whole heads, and copies KV heads when they are too few."""
        kv_divides = self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0
        return self.heads % gpus == 0 and (kv_divides or self.latent is not None)


def read_architecture(config: dict[str, Any]) -> Architecture:
    name, assumed = _family(config)
    inner = config.get("text_config")
    given = config | (inner if isinstance(inner, dict) else {})
    try:
        stated = {key: value for key, value in given.items() if value is not None}
        shape = msgspec.convert(assumed | stated, _Config)
    except msgspec.ValidationError as error:
        raise SetupError(f"config.json does not describe a whole {name}: {error}.") from None
    quantised = given.get("quantization_config") or given.get("compression_config")
    return Architecture(
        name=name,
        layers=shape.num_hidden_layers,
        hidden=shape.hidden_size,
        mlp=shape.intermediate_size or 4 * shape.hidden_size,
        vocabulary=shape.vocab_size,
        heads=shape.num_attention_heads,
        kv_heads=shape.num_key_value_heads or shape.num_attention_heads,
        head_size=shape.head_dim or max(shape.hidden_size // shape.num_attention_heads, 1),
        latent=shape.kv_lora_rank + shape.qk_rope_head_dim if shape.kv_lora_rank else None,
        query_latent=shape.q_lora_rank,
        sliding_layers=_sliding_layers(shape, name),
        window=shape.sliding_window,
        context=shape.max_position_embeddings,
        tied=shape.tie_word_embeddings,
        experts=shape.num_experts_per_tok > 0,
        sees_images="vision_config" in config,
        stored_dtype=given.get("dtype") or given.get("torch_dtype"),
        quantisation=str(quantised.get("quant_method", "quantised"))
        if isinstance(quantised, dict)
        else None,
    )


def _family(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    classes = config.get("architectures")
    name = str(classes[0] if classes and isinstance(classes, list) else config.get("model_type"))
    key = re.sub(r"ForCausalLM$|ForConditionalGeneration$|_", "", name).lower()
    if key not in FAMILIES:
        raise SetupError(
            f"loadtest does not know the architecture {shown(name)} (model_type "
            f"{shown(config.get('model_type'))}), and will not guess its memory. Start it on a GPU "
            f"and read 'GPU KV cache size' in vLLM's log. It knows: {', '.join(sorted(FAMILIES))}."
        )
    return name, FAMILIES[key]


def _sliding_layers(shape: _Config, name: str) -> int:
    if strange := set(shape.layer_types or ()) - {"full_attention", "sliding_attention"}:
        raise SetupError(
            f"loadtest does not know this {name}'s layers of the type {shown(min(strange))}, and "
            "will not guess their memory."
        )
    layers = shape.num_hidden_layers
    if shape.sliding_window <= 0 or not shape.use_sliding_window:
        return 0
    if shape.layer_types:
        return shape.layer_types[:layers].count("sliding_attention")
    if shape.sliding_window_pattern:
        return layers - layers // shape.sliding_window_pattern
    return max(layers - shape.max_window_layers, 0)
