"""Granite-MoE in Megatron's terms: a config map and a name map."""

from typing import Any

from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeRotaryEmbedding

from trainer.architectures.blueprint import NORMS, Blueprint
from trainer.architectures.llama_family import ATTENTION, layer_specs, megatron_config

NAMES = NORMS | ATTENTION | {"mlp.router": ["block_sparse_moe.router"], "mlp.experts": ["block_sparse_moe.experts"]}


def blueprint(hf: Any, **run_options: Any) -> Blueprint:
    config = megatron_config(
        hf,
        **run_options,
        softmax_scale=hf.attention_multiplier,
        num_moe_experts=hf.num_local_experts,
        moe_ffn_hidden_size=hf.intermediate_size,
        moe_router_topk=hf.num_experts_per_tok,
    )
    return Blueprint(
        config,
        layer_specs(config, [True] * hf.num_hidden_layers, hf.residual_multiplier),
        NAMES,
        GraniteMoeRotaryEmbedding(hf),
        embedding_multiplier=hf.embedding_multiplier,
        logits_divisor=hf.logits_scaling,
    )
