"""The architectures that the trainer can build. Each is one module: a config map and a name map."""

from typing import Any

from policy.errors import InputError
from trainer.architectures import glm, granite_moe, llama, qwen3_moe
from trainer.architectures.blueprint import Blueprint

BLUEPRINTS = {
    "glm_moe_dsa": glm.blueprint,
    "granitemoe": granite_moe.blueprint,
    "llama": llama.blueprint,
    "qwen3_moe": qwen3_moe.blueprint,
}


def blueprint_of(hf: Any, **run_options: Any) -> Blueprint:
    """`hf` is transformers' config. `run_options` are the keys of Megatron's config that no base decides."""
    if hf.model_type not in BLUEPRINTS:
        raise InputError(f"the base's model_type is {hf.model_type}: use a base that is one of {', '.join(BLUEPRINTS)}")
    return BLUEPRINTS[hf.model_type](hf, **run_options)
