"""MiniMax-M2: sigmoid routing, and one norm over all the heads of queries, and of keys."""

from typing import Any

from nibble.policy.models.family import Config, Family, Serving

_ASSUMED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
}


def _requires(hf: Any) -> dict[str, tuple[object, object]]:
    return {key: (getattr(hf, key, value), value) for key, value in _ASSUMED.items()}


def _served_keys(config: Config) -> Config:
    """SGLang reads the keys of the model's own code, which transformers does not write."""
    return _ASSUMED | {
        "rotary_dim": int(config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1))
    }


FAMILIES = (
    Family(
        "minimax_m2",
        "MiniMax-M2",
        requires=_requires,
        rotates_part=True,
        in_fp32=("mlp.gate.weight", "e_score_correction_bias"),
        per_layer_keys=("attn_type_list",),
        stored_names={".mlp.": ".block_sparse_moe."},
        expert_projections=("w1", "w3", "w2"),
        serving=Serving(overrides=_served_keys),
    ),
)
