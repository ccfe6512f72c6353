"""OLMoE: experts in every layer, and one norm over all the heads of queries, and of keys."""

from nibble.policy.models.family import Family, Serving

_ASSUMED = {"clip_qkv": None, "norm_topk_prob": False, "rms_norm_eps": 1e-5, "attention_bias": False}

FAMILIES = (Family("olmoe", "OLMoE", serving=Serving(assumes=lambda config: _ASSUMED, divides=False)),)
