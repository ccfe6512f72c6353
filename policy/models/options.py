"""Refusing the options of a config under which a trainer and an engine could compute different things."""

from typing import Any

from nibble.core.errors import InputError
from nibble.policy.models.family import Logits
from nibble.policy.models.registry import family_of

# The other types change their frequencies with the longest sequence in a batch, so no engine could agree with us.
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")
_WITHOUT_WINDOW = ("full_attention", "linear_attention", "indexed_attention")


def check_options(hf: Any) -> None:
    """`hf` is transformers' config."""
    family = family_of(hf.model_type)

    def require(option: str, found: object, *supported: object) -> None:
        if found not in supported:
            needed = " or ".join(map(str, supported))
            raise InputError(f"in {hf.name_or_path}, {option} is {found}, and nibble needs {needed}: use another base")

    require("is_causal", getattr(hf, "is_causal", True), True)
    if not family.has_unlike_layers:
        require("per_layer_config", "set" if hf.is_heterogeneous else None, None)
    for option, (found, needed) in family.requires(hf).items():
        require(option, found, needed)
    if not hasattr(hf, "hidden_activation"):
        require("hidden_act", hf.hidden_act, "silu")
    if family.logits(hf) == Logits():  # The trainer has a head of its own, which does only what the record says.
        for option in ("logits_scaling", "logit_scale"):
            require(option, getattr(hf, option, None) or 1, 1)
        require("final_logit_softcapping", getattr(hf, "final_logit_softcapping", None) or None, None)

    ropes = hf.rope_parameters
    for rope in [ropes] if "rope_type" in ropes else [own for own in ropes.values() if isinstance(own, dict)]:
        require("rope_type", rope["rope_type"], *_STATIC_ROPE_TYPES)
        # Only the proportional type pads its frequencies to the whole head.
        if not (family.rotates_part or rope["rope_type"] == "proportional"):
            require("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), 1.0)

    # transformers' KV cache obeys these even where the model's own mask does not.
    require("attention_chunk_size", getattr(hf, "attention_chunk_size", None), None)
    window = getattr(hf, "sliding_window", None)
    kinds = {
        "none": _WITHOUT_WINDOW,
        "every_layer": ("sliding_attention" if window else "full_attention",),
        "by_layer_type": ("full_attention", "sliding_attention"),
    }[family.windows]
    if family.windows == "none":
        require("sliding_window", window, None)
    for index, kind in enumerate(getattr(hf, "layer_types", None) or []):
        require(f"layer_types[{index}]", kind, *kinds)
