"""What an architecture tells the trainer, and the part of it that is the same for all."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

from policy.errors import InputError

NameMap = dict[str, list[str]]
"""Within a layer: Megatron's name for a module, and the Hugging Face modules that it holds, stacked by rows."""

NORMS: NameMap = {"input_layernorm": ["input_layernorm"], "pre_mlp_layernorm": ["post_attention_layernorm"]}
DENSE_MLP: NameMap = {"mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"], "mlp.linear_fc2": ["mlp.down_proj"]}


@dataclass(frozen=True)
class Blueprint:
    config: TransformerConfig
    layers: list[ModuleSpec]
    names: NameMap
    rotary: nn.Module | None = None
    """transformers' rotary embedding, unless the attention has its own."""
    embedding_multiplier: float = 1.0
    logits_divisor: float = 1.0


def decoder_options(hf: Any) -> dict[str, Any]:
    """Megatron's keys for a causal decoder of equal layers, with RMSNorm and SwiGLU."""
    require("is_causal", getattr(hf, "is_causal", True), True)
    require("per_layer_config", "set" if hf.is_heterogeneous else None, None)
    return dict(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
    )


def require(option: str, found: object, *supported: object) -> None:
    """Refuse an option that a config map would ignore, or that Megatron reads differently from transformers."""
    if found not in supported:
        needed = " or ".join(map(str, supported))
        raise InputError(f"the base's {option} is {found}, and the trainer needs {needed}: use another base")
