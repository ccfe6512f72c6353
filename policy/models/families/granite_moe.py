"""Granite-MoE: experts in every layer, stored fused, and a multiplier at each join."""

from nibble.policy.models.family import Family, Logits

FAMILIES = (
    Family(
        "granitemoe",
        "Granite-MoE",
        logits=lambda hf: Logits(divisor=hf.logits_scaling),
        stored_names={
            "router.weight": "router.layer.weight",
            "experts.gate_up_proj": "input_linear.weight",
            "experts.down_proj": "output_linear.weight",
        },
        expert_projections=("w1", "w3", "w2"),
        fuses_experts=True,
    ),
)
