"""Stock models in the layouts that their makers publish, saved and read by transformers alone."""

import copy
import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models.oracle import as_served, stored_in

_TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2)
_QWEN = dict(depth=1, hidden_size=32, intermediate_size=48, num_heads=2, patch_size=2, num_position_embeddings=16)
_SMALL_IMAGES = _TOWER | dict(image_size=8, patch_size=2)
WRAPPERS = {
    "qwen3_5_text": ("qwen3_5", dict(vision_config=_QWEN | dict(out_hidden_size=64))),
    "qwen3_5_moe_text": ("qwen3_5_moe", dict(vision_config=_QWEN | dict(out_hidden_size=64))),
    "gemma3_text": ("gemma3", dict(vision_config=_SMALL_IMAGES | dict(vision_use_head=False), mm_tokens_per_image=4)),
    "gemma4_text": (
        "gemma4",
        dict(vision_config=_TOWER | dict(num_key_value_heads=2, head_dim=16, patch_size=2, position_embedding_size=8)),
    ),
    "gemma4_unified_text": (
        "gemma4_unified",
        dict(vision_config=dict(patch_size=2, mm_embed_dim=32, mm_posemb_size=8, output_proj_dims=32)),
    ),
    "ministral3": ("mistral3", dict(vision_config=_SMALL_IMAGES | dict(head_dim=16))),
    "deepseek_v3": (
        "kimi_k25",
        dict(vision_config=_TOWER | dict(patch_size=2, pos_emb_height=4, pos_emb_width=4), projection_hidden_size=32),
    ),
}
"""For the kinds that are published with a vision tower, the outer model's type and a tiny tower."""


def save_published(model, folder, **options):
    """`model` is from `make_stock`. A kind in `WRAPPERS` gets a tower, so `deepseek_v3` is saved as Kimi K2.5.

    With a tower, transformers' Gemma 3 ignores `final_logit_softcapping`, which Google leaves unset.
    """
    if (kind := model.config.model_type) not in WRAPPERS:
        return model.save_pretrained(folder, **options)
    outer, keys = WRAPPERS[kind]
    is_tied = model.config.tie_word_embeddings
    config = AutoConfig.for_model(
        outer, text_config=copy.deepcopy(model.config), tie_word_embeddings=is_tied, **copy.deepcopy(keys)
    )
    whole = AutoModelForImageTextToText.from_config(config, dtype=model.dtype)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    whole.save_pretrained(folder, **options)
    for path in folder.glob("*.safetensors*") if outer == "kimi_k25" else ():
        # transformers gives the language model's layers the tower's name for them. Moonshot does not.
        path.write_bytes(path.read_bytes().replace(b"language_model.model.blocks.", b"language_model.model.layers."))
    return None


def load_published(folder, **options):
    """In fp32, with its tower. Every stored tensor must find its place, and no other may be needed."""
    has_tower = "text_config" in json.loads((folder / "config.json").read_text())
    model, report = (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, disable_mmap=True, **options
    )
    assert not any(report.values()), report
    if has_tower and getattr(text := model.config.text_config, "q_lora_rank", None):
        for layer in model.model.language_model.layers:
            layer.self_attn.q_a_layernorm.variance_epsilon = text.rms_norm_eps
            layer.self_attn.kv_a_layernorm.variance_epsilon = text.rms_norm_eps
    return as_served(model.float())  # Beside FP8, transformers leaves some renamed tensors as they are stored.


def rewrite(folder, change):
    """Replace a checkpoint of one file by `change(tensors)`."""
    save_file({name: t.contiguous() for name, t in change(stored_in(folder)).items()}, folder / "model.safetensors")
