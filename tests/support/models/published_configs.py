"""The config.json of models that shipped recipes name, with the published sizes and quantization and little else."""

import json

_DELTA_LAYERS = [layer for layer in range(40) if layer % 4 != 3]
_QWEN_FP8 = [
    *(f"{layer}.linear_attn.{name}" for layer in _DELTA_LAYERS for name in ("in_proj_qkv", "in_proj_z", "out_proj")),
    *(f"{layer}.self_attn.{letter}_proj" for layer in range(3, 40, 4) for letter in "qkvo"),
]
_QWEN_MLPS = ("experts", "shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert.down_proj")
_QWEN_FORMATS = {
    **{f"model.language_model.layers.{name}": "FP8" for name in _QWEN_FP8},
    **{f"model.language_model.layers.{layer}.mlp.{name}": "W4A16_NVFP4" for layer in range(40) for name in _QWEN_MLPS},
    "lm_head": "W4A16_NVFP4",
}
_QWEN3_6 = dict(
    model_type="qwen3_5_moe",
    text_config=dict(
        model_type="qwen3_5_moe_text",
        vocab_size=248320,
        hidden_size=2048,
        num_hidden_layers=40,
        layer_types=["linear_attention" if layer in _DELTA_LAYERS else "full_attention" for layer in range(40)],
        **dict(num_attention_heads=16, num_key_value_heads=2, head_dim=256),
        **dict(linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128),
        **dict(num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512),
    ),
    vision_config=dict(depth=27, hidden_size=1152, intermediate_size=4304),
    quantization_config=dict(
        quant_method="modelopt",
        quant_algo="MIXED_PRECISION",
        quantized_layers={name: {"quant_algo": form} for name, form in _QWEN_FORMATS.items()},
    ),
)
_GPT_OSS = dict(
    model_type="gpt_oss",
    vocab_size=201088,
    hidden_size=2880,
    num_hidden_layers=24,
    **dict(num_attention_heads=64, num_key_value_heads=8, head_dim=64, sliding_window=128),
    **dict(num_local_experts=32, num_experts_per_tok=4, intermediate_size=2880),
    quantization_config=dict(quant_method="mxfp4"),
)
_GLM = dict(  # transformers' defaults are its sizes.
    model_type="glm_moe_dsa",
    vocab_size=154880,
    num_hidden_layers=78,
    indexer_types=["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)],
    quantization_config=dict(
        quant_method="modelopt",
        quant_algo="NVFP4",
        ignore=["lm_head", "*.self_attn*", "*.shared_experts*", *(f"model.layers.{layer}.*" for layer in range(3))],
    ),
)
_KIMI = dict(
    model_type="kimi_k25",
    text_config=dict(
        model_type="kimi_k2",
        vocab_size=163840,
        hidden_size=7168,
        num_hidden_layers=61,
        **dict(num_attention_heads=64, num_key_value_heads=64, q_lora_rank=1536, kv_lora_rank=512),
        **dict(first_k_dense_replace=1, intermediate_size=18432, n_group=1, topk_group=1),
        **dict(n_routed_experts=384, num_experts_per_tok=8, moe_intermediate_size=2048),
        quantization_config=dict(
            quant_method="compressed-tensors",
            format="pack-quantized",
            config_groups={"group_0": dict(targets=["Linear"], weights=dict(type="int", num_bits=4, group_size=32))},
            ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
        ),
    ),
    vision_config=dict(vt_num_hidden_layers=27, vt_hidden_size=1152, vt_intermediate_size=4304),
)
_QWEN3 = dict(
    model_type="qwen3",
    vocab_size=151936,
    hidden_size=1024,
    num_hidden_layers=28,
    **dict(num_attention_heads=16, num_key_value_heads=8, head_dim=128, intermediate_size=3072),
    tie_word_embeddings=True,
)
CONFIGS = {
    "nvidia/Qwen3.6-35B-A3B-NVFP4": _QWEN3_6,
    "openai/gpt-oss-20b": _GPT_OSS,
    "nvidia/GLM-5.3-NVFP4": _GLM,
    "moonshotai/Kimi-K2.5": _KIMI,
    "Qwen/Qwen3-0.6B": _QWEN3,
}


def write_config(hub_id, folder):
    (folder / "config.json").write_text(json.dumps(CONFIGS[hub_id]))
    return folder
