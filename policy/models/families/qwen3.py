"""Qwen3: norms on queries and keys. Its mixture has experts in the layers that its config picks."""

from nibble.core.errors import InputError
from nibble.policy.models.family import USE_EMBEDDED, Config, Family, Serving


def _check_served(name: str, config: Config) -> None:
    dense, step = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step") or 1
    for layer in range(config["num_hidden_layers"]):
        if layer in dense or (layer + 1) % step:
            raise InputError(
                f"layer {layer} of {name} is dense, and SGLang would serve it wrongly, as it gives experts "
                f"to every layer of a Qwen3-MoE: {USE_EMBEDDED}"
            )


FAMILIES = (
    Family("qwen3", "Qwen3", windows="by_layer_type"),
    Family(
        "qwen3_moe",
        "Qwen3-MoE",
        windows="every_layer",
        layer_number_keys=("mlp_only_layers",),
        serving=Serving(check=_check_served),
    ),
)
