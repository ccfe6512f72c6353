"""The layer that Llama and its descendants share: grouped-query attention, then a dense or a routed MLP."""

from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from trainer.architectures.blueprint import NameMap, decoder_options, require
from trainer.grouped_attention import GroupedQueryAttention
from trainer.layers import Norm, SpecProvider, residual_add

ATTENTION: NameMap = {
    f"self_attention.{name}": [f"self_attn.{name}"]
    for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")
}
# The other types change their frequencies with the longest sequence in a batch, so no engine could agree with us.
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")


def megatron_config(
    hf: Any, *, mlp_bias: bool = False, norm_topk_prob: bool = True, **options: Any
) -> TransformerConfig:
    """`options` are further keys of Megatron's config."""
    _refuse_variants(hf)
    config = TransformerConfig(
        **decoder_options(hf),
        num_query_groups=hf.num_key_value_heads,
        kv_channels=getattr(hf, "head_dim", hf.hidden_size // hf.num_attention_heads),
        add_qkv_bias=hf.attention_bias,
        add_bias_linear=mlp_bias,
        moe_router_pre_softmax=True,
        **options,
    )
    # A softmax after the top-k is a renormalized one before it. Megatron's constructor refuses that for top-1,
    # as the router could not learn, but ours is frozen.
    config.moe_router_pre_softmax = not norm_topk_prob
    return config


def layer_specs(config: TransformerConfig, routed: list[bool], residual_multiplier: float = 1.0) -> list[ModuleSpec]:
    """`routed` says of each layer whether it has experts."""

    def layer(num_experts: int | None) -> ModuleSpec:
        submodules = TransformerLayerSubmodules(
            input_layernorm=Norm,
            self_attention=GroupedQueryAttention,
            self_attn_bda=residual_add(residual_multiplier),
            pre_mlp_layernorm=Norm,
            mlp=get_mlp_module_spec_for_backend(SpecProvider(), num_experts),
            mlp_bda=residual_add(residual_multiplier),
        )
        return ModuleSpec(TransformerLayer, submodules=submodules)

    return [layer(config.num_moe_experts if has_experts else None) for has_experts in routed]


def _refuse_variants(hf: Any) -> None:
    rope = hf.rope_parameters
    require("rope_type", rope["rope_type"], *_STATIC_ROPE_TYPES)
    if rope["rope_type"] != "proportional":  # Only that type pads its frequencies to the whole head.
        require("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), 1.0)
    # transformers' KV cache obeys these even where the model's own mask does not.
    for option in ("sliding_window", "attention_chunk_size"):
        require(option, getattr(hf, option, None), None)
    for layer, kind in enumerate(getattr(hf, "layer_types", None) or []):
        require(f"layer_types[{layer}]", kind, "full_attention")
