"""Llama in Megatron's terms: a config map and a name map."""

from typing import Any

from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from trainer.architectures.blueprint import DENSE_MLP, NORMS, Blueprint
from trainer.architectures.llama_family import ATTENTION, layer_specs, megatron_config

NAMES = NORMS | ATTENTION | DENSE_MLP


def blueprint(hf: Any, **run_options: Any) -> Blueprint:
    config = megatron_config(hf, **run_options, mlp_bias=hf.mlp_bias)
    return Blueprint(config, layer_specs(config, [False] * hf.num_hidden_layers), NAMES, LlamaRotaryEmbedding(hf))
