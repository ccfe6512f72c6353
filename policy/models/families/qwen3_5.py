"""Qwen3.5, Qwen3.6 and Qwen3-Next: gated delta nets in most layers, and gated attention in the others."""

from dataclasses import replace
from typing import Any

from nibble.core.errors import InputError
from nibble.policy.models.family import Config, Family, Serving

_LORA_NAMES = {
    **dict.fromkeys(("in_proj_qkv", "in_proj_z", "in_proj_qkvz"), "in_proj_qkvz"),
    **dict.fromkeys(("in_proj_b", "in_proj_a", "in_proj_ba"), "in_proj_ba"),
    "out_proj": "out_proj",
}


def _requires(hf: Any) -> dict[str, tuple[object, object]]:
    return {"attn_output_gate": (getattr(hf, "attn_output_gate", True), True)}


def _requires_of_mixture(hf: Any) -> dict[str, tuple[object, object]]:
    return _requires(hf) | {
        "mlp_only_layers": (getattr(hf, "mlp_only_layers", None) or [], []),
        "norm_topk_prob": (getattr(hf, "norm_topk_prob", True), True),
    }


def _truncated(config: Config, count: int) -> Config:
    """transformers' cache takes a sequence's length from a layer with attention."""
    kinds = config.get("layer_types") or ()
    first = kinds.index("full_attention") + 1 if "full_attention" in kinds else config.get("full_attention_interval", 4)
    if count < first:
        raise InputError(f"model.layers is {count}, which leaves no layer with attention: set it to {first} or more")
    return {}


def _interval(config: Config) -> int:
    return [*config["layer_types"], "full_attention"].index("full_attention") + 1


def _served_keys(config: Config) -> Config:
    rope = {"partial_rotary_factor": 1.0} | config["rope_parameters"]
    outside = {key: rope[key] for key in ("partial_rotary_factor", "rope_theta")}  # SGLang reads them there.
    return outside | {"full_attention_interval": _interval(config)}


def _served_layers(config: Config) -> Config:
    """SGLang reads only the interval between the layers that attend."""
    layers = range(1, config["num_hidden_layers"] + 1)
    return {"layer_types": ["linear_attention" if layer % _interval(config) else "full_attention" for layer in layers]}


_DENSE = Family(
    "qwen3_5_text",
    "Qwen3.5",
    wrappers=("qwen3_5",),
    requires=_requires,
    rotates_part=True,
    in_fp32=("A_log",),
    truncated=_truncated,
    serving=Serving(overrides=_served_keys, assumes=_served_layers, lora_names=_LORA_NAMES),
)
_MIXTURE = replace(_DENSE, title="Qwen3.5-MoE", wrappers=("qwen3_5_moe",), requires=_requires_of_mixture)
FAMILIES = (
    _DENSE,
    replace(_MIXTURE, model_type="qwen3_5_moe_text"),
    replace(_DENSE, model_type="qwen3_next", title="Qwen3-Next", wrappers=(), layer_number_keys=("mlp_only_layers",)),
)
