"""What a config alone says of a model, by way of transformers' model on the meta device."""

import copy
import re
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from policy.errors import InputError


def make_config(described: dict[str, Any], name: str) -> Any:
    try:
        config = CONFIG_MAPPING[described["model_type"]].from_dict(described)
    except Exception as error:  # transformers' validators raise errors of several unrelated families.
        raise InputError(f"transformers cannot read the config.json of {name}, so correct it: {error}") from error
    if config.hidden_act != "silu":
        raise InputError(f"the hidden_act of {name} is {config.hidden_act}, and nibble needs silu: use another base")
    config.name_or_path = name
    return config


def empty_model(config: Any) -> Any:
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    except (KeyError, ValueError, ImportError, ZeroDivisionError) as error:
        raise InputError(
            f"transformers cannot build a model from the config.json of {config.name_or_path}, so correct it: {error!r}"
        ) from error
    for name, module in model.named_modules():
        # transformers gives MLA's latent norms 1e-6, whatever the config says. SGLang and vLLM follow the config.
        if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
            module.variance_epsilon = config.rms_norm_eps
    return model


def logical_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """Every tensor of the model. A routed projection is one `[experts, out, in]` stack, with gate and up apart."""
    shapes = {}
    for name, tensor in model.state_dict().items():
        if name.endswith("experts.gate_up_proj"):
            for half in ("gate_proj", "up_proj"):
                shapes[name.replace("gate_up_proj", f"{half}.weight")] = tuple(tensor.chunk(2, dim=1)[0].shape)
        elif not (name == "lm_head.weight" and model.config.tie_word_embeddings):
            shapes[f"{name}.weight" if tensor.ndim == 3 else name] = tuple(tensor.shape)
    return shapes


def names_kept_in_fp32(model: Any) -> set[str]:
    """What feeds a top-k, where transformers does not round it to bf16."""
    patterns = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    return {name for name in model.state_dict() if any(re.search(pattern, name) for pattern in patterns)}


def expert_modules(model: Any) -> list[str]:
    return [name for name, _ in model.named_modules() if name.endswith(".experts")]
