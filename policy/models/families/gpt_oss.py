"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and clamps."""

from typing import Any

from nibble.policy.models.family import Family, Serving


def _gate(hf: Any, gate: Any, up: Any) -> Any:
    gate = gate.clamp(max=hf.swiglu_limit)
    return gate * (gate * hf.swiglu_alpha).sigmoid() * (up.clamp(-hf.swiglu_limit, hf.swiglu_limit) + 1)


# SGLang would build attention in the config's dtype, whatever the server's.
_SERVING = Serving(overrides=lambda config: {"dtype": None, "torch_dtype": None}, obeys_windows=True)
FAMILIES = (
    Family(
        "gpt_oss",
        "gpt-oss",
        windows="by_layer_type",
        gate=_gate,
        fuses_experts=True,
        interleaves_experts=True,
        serving=_SERVING,
    ),
)
