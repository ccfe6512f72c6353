"""What a config alone says of a model, by way of transformers' model on the meta device."""

import copy
import json
import re
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from nibble.core.errors import InputError
from nibble.policy.cuts import Shape
from nibble.policy.models.anatomy import Anatomy, Mixer
from nibble.policy.models.family import Config
from nibble.policy.models.options import check_options
from nibble.policy.models.registry import family_of
from nibble.policy.names import PROJECTIONS

# With `auto_map`, transformers would offer to run the repository's own code. The last five say how a model was last
# called, and what it returned: fine-tuning for an auxiliary loss leaves `output_router_logits`, which breaks decoding.
_NOT_OF_THE_MODEL = (
    *("model_type", "auto_map"),
    *("attn_implementation", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
)


def make_config(described: Config, name: str) -> Any:
    """transformers' config of a language model that nibble can train."""
    model_type = family_of(described["model_type"], name).model_type
    own = {key: value for key, value in copy.deepcopy(described).items() if key not in _NOT_OF_THE_MODEL}
    try:
        config = CONFIG_MAPPING[model_type].from_dict(own)
    except Exception as error:  # transformers' validators raise errors of several unrelated families.
        raise InputError(f"transformers cannot read the config.json of {name}, so correct it: {error}") from error
    config.name_or_path = name
    check_options(config)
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


def anatomy_of(model: Any) -> Anatomy:
    hf, family = model.config, family_of(model.config.model_type)
    kept = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ()), *family.in_fp32]
    top_k = getattr(hf, "num_experts_per_tok", None) or getattr(hf, "top_k_experts", None)
    return Anatomy(
        config=json.loads(hf.to_json_string(use_diff=False)),
        shapes=_logical_shapes(model),
        in_fp32=frozenset(name for name in model.state_dict() if any(re.search(pattern, name) for pattern in kept)),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        mixers=tuple(map(_mixer_of, model.model.layers)),
        top_k=top_k if top_k and expert_modules(model) else 0,
        stage_starts=tuple(family.stage_starts(hf)),
    )


def expert_modules(model: Any) -> list[str]:
    return [name for name, _ in model.named_modules() if name.endswith(".experts")]


def _logical_shapes(model: Any) -> dict[str, Shape]:
    is_transposed, shapes = family_of(model.config.model_type).interleaves_experts, {}
    for name, tensor in model.state_dict().items():
        if fused := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?", name):
            parts = PROJECTIONS[:2] if fused[2] == "gate_up" else PROJECTIONS[2:]
            stack = tensor.mT if is_transposed and not fused[3] else tensor
            for part, half in zip(parts, stack.chunk(len(parts), dim=1), strict=True):
                shapes[f"{fused[1]}.{part}.{'bias' if fused[3] else 'weight'}"] = tuple(half.shape)
        elif not (name == "lm_head.weight" and model.config.tie_word_embeddings):
            shapes[name] = tuple(tensor.shape)
    return shapes


def _mixer_of(layer: Any) -> Mixer:
    if net := getattr(layer, "linear_attn", None):
        return Mixer("delta_net", net.num_v_heads, net.num_k_heads, net.head_k_dim, net.head_v_dim)
    attention = layer.self_attn
    hf, heads = attention.config, attention.config.num_attention_heads
    if hasattr(attention, "kv_b_proj"):
        kind: Any = "sparse_latent" if hasattr(attention, "indexer") else "latent"
        return Mixer(kind, heads, heads, attention.qk_head_dim, attention.v_head_dim)
    window = getattr(attention, "sliding_window", getattr(hf, "sliding_window", None))
    key_heads = heads // attention.num_key_value_groups
    return Mixer("attention", heads, key_heads, attention.head_dim, attention.head_dim, window)
