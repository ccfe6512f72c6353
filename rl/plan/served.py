"""The weights as SGLang holds them, where that differs from the trainer."""

import math
from dataclasses import replace

from nibble.policy.cuts import Cut, shape_of
from nibble.policy.names import layer_of
from nibble.policy.settings import TARGETS, AdapterSpec
from nibble.rl.plan.outline import Outline
from nibble.rollout.engines.sglang import flags

_MXFP4_HIDDEN, _MXFP4_WIDTH = 256, 128  # The most that any of its kernels pads to.
_LOADS_TOWER = ("gemma3", "kimi_k25", "mistral3")  # Its classes for the others can leave theirs out.


def as_served(outline: Outline) -> Outline:
    """On a GPU, FP8 stays FP8. The CPU server has no kernel for that, or for 4 bits."""
    formats = {**dict.fromkeys(outline.in_fp8, "fp8"), **outline.model.formats} if outline.on_gpu else {}
    return replace(outline, model=replace(outline.model, formats=formats), adapter=_slot_of(outline.adapter))


def served_share(outline: Outline, share: dict[str, Cut]) -> dict[str, Cut]:
    """Each GPU has at least one whole key head, and MXFP4 experts are padded."""

    def served(name: str, cut: Cut) -> Cut:
        shape = list(shape_of(cut))
        if ".k_proj." in name or ".v_proj." in name:
            shape[0] = max(shape[0], outline.model.anatomy.mixers[layer_of(name) or 0].key_dim)
        elif outline.model.formats.get(name) == "mxfp4":
            units = (_MXFP4_HIDDEN, _MXFP4_WIDTH) if ".down_proj." in name else (_MXFP4_WIDTH, _MXFP4_HIDDEN)
            shape[-2:] = (math.ceil(size / unit) * unit for size, unit in zip(shape[-2:], units, strict=True))
        return tuple(slice(0, size) for size in shape)

    return {name: served(name, cut) for name, cut in share.items()}


def tower_bytes(outline: Outline) -> int:
    """A bound on a vision tower that is loaded though it is never used: gated MLPs, and all of it on each GPU."""
    if outline.stored_config["model_type"] not in _LOADS_TOWER:
        return 0
    sizes = {key.removeprefix("vt_"): value for key, value in outline.stored_config.get("vision_config", {}).items()}
    layers, width, inner = (sizes.get(key, 0) for key in ("num_hidden_layers", "hidden_size", "intermediate_size"))
    return layers * width * (4 * width + 3 * inner) * outline.activation_size


def _slot_of(spec: AdapterSpec) -> AdapterSpec:
    """What one of SGLang's slots has room for: one rank, two As for gate and up, and every kind of MLP or none."""
    asked = spec.settings.targets
    mlps = () if asked == ("attention",) else ("mlp", "shared_experts", "experts")
    targets = tuple(target for target in TARGETS if target in (*asked, *mlps))
    experts = spec.settings.experts if "experts" in asked else "per_expert"
    settings = spec.settings.model_copy(update={"rank": flags.lora_rank(spec), "targets": targets, "experts": experts})
    return AdapterSpec(settings, shares_gate_up_a=False)
