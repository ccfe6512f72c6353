"""DeepSeek V3, and Kimi K2 with it: latent attention, and grouped sigmoid routing. V3.2's attention is sparse."""

from typing import Any

from nibble.policy.models.family import Family, Serving

ROUTING = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
"""transformers assumes these, and SGLang reads them."""
SERVING = Serving(keys=ROUTING, overrides=lambda config: ROUTING)


def requires(hf: Any) -> dict[str, tuple[object, object]]:
    assumed = {key: (getattr(hf, key, ROUTING[key]), ROUTING[key]) for key in ("topk_method", "scoring_func")}
    return assumed | {"n_shared_experts > 0": (hf.n_shared_experts > 0, True)}


FAMILIES = (
    Family(
        "deepseek_v3",
        "DeepSeek V3 and Kimi K2",
        aliases=("kimi_k2",),
        wrappers=("kimi_k25",),
        requires=requires,
        mtp_layers=1,
        serving=SERVING,
    ),
    Family("deepseek_v32", "DeepSeek V3.2", requires=requires, mtp_layers=1, serving=SERVING),
)
