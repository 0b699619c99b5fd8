"""Published models as folders of headers, and what vLLM 0.19 logged when it started them.

The shapes are the models' own. The logs are from an H100 of 79.19 GiB at a share of 95%, published
in llm-d-incubation/llm-d-planner (Apache-2.0).
"""

import json
import math

H100 = "--gpu-memory 79.19GiB --gpu-share 95%"
_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F8_E4M3": 1}


def config(family, layers, hidden, mlp, heads, kv_heads, vocabulary, **more):
    return {
        "architectures": [f"{family}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
        "torch_dtype": "bfloat16",
        **more,
    }


LLAMA_8B = config("Llama", 32, 4096, 14336, 32, 8, 128256)
LLAMA_70B = config("Llama", 80, 8192, 28672, 64, 8, 128256)
QWEN_72B = config("Qwen2", 80, 8192, 29568, 64, 8, 152064, sliding_window=131072)
QWEN_30B = config("Qwen3Moe", 48, 2048, 6144, 32, 4, 151936, head_dim=128, num_experts_per_tok=8)
QWEN_30B |= {"num_experts": 128, "moe_intermediate_size": 768}
DEEPSEEK = config("DeepseekV2", 27, 2048, 10944, 16, 16, 102400, num_experts_per_tok=6)
DEEPSEEK |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 1}
DEEPSEEK |= {"num_experts": 64 + 2, "moe_intermediate_size": 1408}  # two are shared
GEMMA_9B = config("Gemma2", 42, 3584, 14336, 16, 8, 256000, head_dim=256, sliding_window=4096)

# A name, its config, how its layers are stored, the flags, and the logged weights and KV tokens.
LOGGED = [
    ("Llama-3.1-8B", LLAMA_8B, "BF16", "", 14.99, 476_016),
    ("Llama-3.1-8B, FP8 cache", LLAMA_8B, "BF16", "--kv-cache-dtype fp8", 14.99, 952_032),
    ("Llama-3.1-8B, w4a16", LLAMA_8B, "w4", "", 5.38, 554_704),
    ("Llama-3.1-8B on 4 GPUs", LLAMA_8B, "BF16", "--tensor-parallel 4", 3.77, 2_209_792),
    ("Llama-3.3-70B, FP8, on 2", LLAMA_70B, "F8_E4M3", "--tensor-parallel 2", 33.88, 244_304),
    ("Qwen2.5-72B on 2", QWEN_72B, "BF16", "--tensor-parallel 2", 67.8, 19_920),
    ("Qwen3-30B-A3B", QWEN_30B, "BF16", "", 56.88, 168_288),
    ("DeepSeek-V2-Lite", DEEPSEEK, "BF16", "", 29.43, 1_505_552),
    ("Gemma-2-9B", GEMMA_9B, "BF16", "", 17.22, 168_880),
]


def _matrices(shape, layer):
    hidden, heads = shape["hidden_size"], shape["num_attention_heads"]
    size = shape.get("head_dim", hidden // heads)
    yield "o_proj", [hidden, heads * size]
    if latent := shape.get("kv_lora_rank"):
        yield "q_proj", [heads * (size + shape["qk_rope_head_dim"]), hidden]
        yield "kv_a_proj_with_mqa", [latent + shape["qk_rope_head_dim"], hidden]
        yield "kv_b_proj", [heads * 2 * size, latent]
    else:
        yield "q_proj", [heads * size, hidden]
        yield "kv_proj", [2 * shape["num_key_value_heads"] * size, hidden]
    if "num_experts" in shape and layer >= shape.get("first_k_dense_replace", 0):
        yield "experts", [shape["num_experts"] * 3 * shape["moe_intermediate_size"], hidden]
    else:
        yield "mlp", [3 * shape["intermediate_size"], hidden]


def tensors(shape, stored="BF16"):
    plain = "F32" if stored == "F32" else "BF16"
    table = plain, [shape["vocab_size"], shape["hidden_size"]]
    found = {"model.embed_tokens.weight": table}
    if "Gemma" not in shape["architectures"][0]:
        found["lm_head.weight"] = table
    for layer in range(shape["num_hidden_layers"]):
        for part, (rows, columns) in _matrices(shape, layer):
            name = f"model.layers.{layer}.{part}"
            if stored == "w4":
                found[f"{name}.qweight"] = "I32", [rows, columns // 8]
                found[f"{name}.scales"] = "BF16", [rows, columns // 128]
            else:
                found[f"{name}.weight"] = stored, [rows, columns]
    return found


def write(folder, shape, stored="BF16", *, index_only=False, listed=None):
    """A model's folder without its weights: a safetensors header, or only the index."""
    folder.mkdir(parents=True, exist_ok=True)
    if stored not in ("BF16", "F32"):
        shape = shape | {"quantization_config": {"quant_method": "compressed-tensors"}}
    (folder / "config.json").write_text(json.dumps(shape))
    header, end = {}, 0
    for name, (dtype, sides) in (listed or tensors(shape, stored)).items():
        start, end = end, end + math.prod(sides) * _BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": sides, "data_offsets": [start, end]}
    if index_only:
        index = {
            "metadata": {"total_size": end},
            "weight_map": dict.fromkeys(header, "a.safetensors"),
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
        (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    return folder
