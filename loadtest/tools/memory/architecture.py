"""The shape of a model, from its config.json.

Only the families listed here are read. A config alone does not show that a model keeps a state in
place of a cache, or shares its cache between layers, so any other is refused by name.
"""

import re
from typing import Annotated, Any

import msgspec
from msgspec import field

from loadtest.files.problems import shown
from servers.errors import SetupError, or_else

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


class Architecture(msgspec.Struct, kw_only=True):
    """A field's `name` is its key in config.json."""

    name: str
    layers: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = field(name="num_hidden_layers")
    hidden: _Size = field(name="hidden_size")
    heads: _Size = field(name="num_attention_heads")
    vocabulary: _Size = field(name="vocab_size")
    mlp: _Size = field(name="intermediate_size", default=0)
    kv_heads: _Size = field(name="num_key_value_heads", default=0)
    head_size: _Size = field(name="head_dim", default=0)
    context: _Size | None = field(name="max_position_embeddings", default=None)
    # The output layer is the embedding table, so it is loaded once.
    tied: bool = field(name="tie_word_embeddings", default=False)
    experts_a_token: int = field(name="num_experts_per_tok", default=0)
    kv_lora_rank: _Size | None = None
    query_latent: int = field(name="q_lora_rank", default=0)
    qk_rope_head_dim: int = 0
    window: int = field(name="sliding_window", default=0)
    use_sliding_window: bool = True
    sliding_window_pattern: _Size | None = None  # every Nth layer sees the whole context
    max_window_layers: int = 0  # so do this many layers at the start
    layer_types: list[str] = []
    vision_config: Any = None
    dtype: Any = None
    torch_dtype: Any = None  # its older name
    quantization_config: Any = None
    compression_config: Any = None  # likewise

    def __post_init__(self) -> None:
        """Transformers' defaults."""
        self.mlp = self.mlp or 4 * self.hidden
        self.kv_heads = self.kv_heads or self.heads
        self.head_size = self.head_size or max(self.hidden // self.heads, 1)

    @property
    def quantised(self) -> bool:
        return bool(self.quantization_config or self.compression_config)

    @property
    def latent(self) -> int | None:
        """With MLA, the values that a layer caches for a token, whatever the heads."""
        return self.kv_lora_rank and self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def sliding_layers(self) -> int:
        if self.window <= 0 or not self.use_sliding_window:
            return 0
        if self.layer_types:
            return self.layer_types[: self.layers].count("sliding_attention")
        if self.sliding_window_pattern:
            return self.layers - self.layers // self.sliding_window_pattern
        return max(self.layers - self.max_window_layers, 0)

    def splits_over(self, gpus: int) -> bool:
        """Tensor parallelism deals out whole heads, and copies KV heads when they are too few."""
        kv_divides = self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0
        return self.heads % gpus == 0 and (kv_divides or self.latent is not None)


def read_architecture(config: dict[str, Any]) -> Architecture:
    name, assumed = _family(config)
    inner = config.get("text_config")
    given = config | (inner if isinstance(inner, dict) else {})
    stated = {key: value for key, value in given.items() if value is not None}
    with or_else(f"config.json does not describe a whole {name}", "Download it again."):
        shape = msgspec.convert(assumed | stated | {"name": name}, Architecture)
    if strange := set(shape.layer_types) - {"full_attention", "sliding_attention"}:
        raise SetupError(
            f"loadtest does not know this {name}'s layers of the type {shown(min(strange))}, and "
            "will not guess their memory."
        )
    return shape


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
