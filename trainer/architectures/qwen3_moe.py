"""Qwen3-MoE in Megatron's terms: a config map and a name map."""

from typing import Any

from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeRotaryEmbedding

from trainer.architectures.blueprint import DENSE_MLP, NORMS, Blueprint
from trainer.architectures.llama_family import ATTENTION, layer_specs, megatron_config

NAMES = NORMS | ATTENTION | DENSE_MLP | {"mlp.router": ["mlp.gate"], "mlp.experts": ["mlp.experts"]}


def blueprint(hf: Any, **run_options: Any) -> Blueprint:
    routed = [
        hf.num_experts > 0 and layer not in hf.mlp_only_layers and (layer + 1) % hf.decoder_sparse_step == 0
        for layer in range(hf.num_hidden_layers)
    ]
    experts = dict(
        moe_layer_freq=[int(has_experts) for has_experts in routed],
        num_moe_experts=hf.num_experts,
        moe_ffn_hidden_size=hf.moe_intermediate_size,
        moe_router_topk=hf.num_experts_per_tok,
        norm_topk_prob=hf.norm_topk_prob,
    )
    config = megatron_config(hf, **run_options, qk_layernorm=True, **experts if any(routed) else {})
    return Blueprint(config, layer_specs(config, routed), NAMES, Qwen3MoeRotaryEmbedding(hf))
