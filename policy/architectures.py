"""The architectures that nibble reads, and where their checkpoints differ from transformers' model."""

from dataclasses import dataclass, field
from typing import Any

from policy.names import PROJECTIONS


@dataclass(frozen=True)
class Architecture:
    title: str
    stored_endings: dict[str, str] = field(default_factory=dict)
    """The end of a tensor's name in transformers' model, and what published checkpoints have there."""
    expert_projections: tuple[str, ...] = PROJECTIONS
    """What one stored expert's gate, up and down are called."""
    fuses_experts: bool = False
    """Whether transformers expects to find a layer's experts in one tensor."""
    mtp_layers: int = 0
    """Multi-token-prediction layers after the last, where the config does not count them."""
    serving_keys: dict[str, Any] = field(default_factory=dict)
    """What SGLang needs in config.json, and transformers does not write."""

    def published(self, name: str) -> str:
        for ending, stored in self.stored_endings.items():
            if name.endswith(ending):
                return name.removesuffix(ending) + stored
        return name

    def expert_name(self, stack: str, expert: int) -> str:
        """The stored name of one expert's weight, from that of the stack: `...experts.gate_proj.weight`."""
        module, projection, _ = stack.rsplit(".", 2)
        return f"{module}.{expert}.{self.expert_projections[PROJECTIONS.index(projection)]}.weight"


ARCHITECTURES = {
    "glm_moe_dsa": Architecture(
        "GLM-5.2",
        mtp_layers=1,
        serving_keys={
            **{"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
            "indexer_rope_interleave": True,
        },
    ),
    "qwen3_moe": Architecture("Qwen3-MoE"),
    "granitemoe": Architecture(
        "Granite-MoE",
        stored_endings={
            "router.weight": "router.layer.weight",
            "experts.gate_up_proj": "input_linear.weight",
            "experts.down_proj": "output_linear.weight",
        },
        expert_projections=("w1", "w3", "w2"),
        fuses_experts=True,
    ),
    "llama": Architecture("Llama"),
}
