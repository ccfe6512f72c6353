"""Gemma 3 and 4: windows in most layers, and GELU. Gemma 4 may have experts beside its MLP, or share its keys."""

from dataclasses import replace
from typing import Any

from nibble.core.errors import InputError
from nibble.policy.models.family import Config, Family, Logits, Serving


def _requires(hf: Any) -> dict[str, tuple[object, object]]:
    return {
        "hidden_activation": (hf.hidden_activation, "gelu_pytorch_tanh"),
        "attn_logit_softcapping": (getattr(hf, "attn_logit_softcapping", None), None),
        # "vision" concerns only the tokens of an image.
        "use_bidirectional_attention": (hf.use_bidirectional_attention in (True, "all"), False),
    }


def _gate(hf: Any, gate: Any, up: Any) -> Any:
    from torch.nn.functional import gelu

    return gelu(gate, approximate="tanh") * up


def _stage_starts(hf: Any) -> range:
    """In the small models, a layer also reads the embeddings, or an earlier layer's keys."""
    reads_back = getattr(hf, "hidden_size_per_layer_input", 0) or hf.num_kv_shared_layers
    return range(1 if reads_back else hf.num_hidden_layers)


def _truncated(config: Config, count: int) -> Config:
    """transformers makes the last layer attend to everything, and counts those that share keys from the end."""
    layers = config["num_hidden_layers"]
    if config.get("hidden_size_per_layer_input", config["model_type"] == "gemma4_text"):
        raise InputError("this Gemma 4 has one embedding for all its layers, and cannot be cut: leave out model.layers")
    kinds = config.get("layer_types") or (5 * ["sliding_attention"] + ["full_attention"]) * layers
    ends = [end for end in range(1, layers + 1) if kinds[end - 1] == "full_attention" or end == layers]
    if count not in ends:
        raise InputError(f"model.layers is {count}, and Gemma 4 must end in full attention: set it to one of {ends}")
    return {"num_kv_shared_layers": max(0, count - layers + (config.get("num_kv_shared_layers") or 0))}


_SERVING = Serving(
    overrides=lambda config: {"num_experts_per_tok": config.get("top_k_experts")},  # For its record of routes.
    obeys_windows=True,
    lora_names={name: name for name in ("per_layer_input_gate", "per_layer_projection")},
)
_GEMMA_3 = Family(
    "gemma3_text",
    "Gemma 3",
    wrappers=("gemma3",),
    requires=_requires,
    windows="by_layer_type",
    logits=lambda hf: Logits(cap=hf.final_logit_softcapping),
    serving=Serving(obeys_windows=True),
)
_GEMMA_4 = replace(
    _GEMMA_3,
    model_type="gemma4_text",
    title="Gemma 4",
    wrappers=("gemma4",),
    has_unlike_layers=True,
    gate=_gate,
    stage_starts=_stage_starts,
    truncated=_truncated,
    fuses_experts=True,
    serving=_SERVING,
)
_UNIFIED = replace(_GEMMA_4, model_type="gemma4_unified_text", title="Gemma 4 Unified", wrappers=("gemma4_unified",))
# SGLang would build the towers, and never sample the tokens that end an image or a sound.
_UNSET = dict.fromkeys(("vision_config", "audio_config", "eoi_token_id", "eoa_token_id", "eoa_token_index"))
FAMILIES = (_GEMMA_3, _GEMMA_4, replace(_UNIFIED, serving=replace(_SERVING, needs_tower=True, outer_overrides=_UNSET)))
