"""GLM-5 to 5.3: sparse latent attention, and sigmoid routing beside a shared expert."""

from typing import Any

from nibble.core.errors import InputError
from nibble.policy.models.families import deepseek
from nibble.policy.models.family import USE_EMBEDDED, Config, Family, Serving

_DENSE_LAYERS, _SERVED_INDEX_HEAD_DIM = 3, 128
# transformers and the trainer always interleave. SGLang would rotate halves, and select other keys.
_INTERLEAVED = {"indexer_rope_interleave": True}


def _routed_layers(config: Config) -> list[bool]:
    if kinds := config.get("mlp_layer_types"):
        return [kind == "sparse" for kind in kinds]
    return [layer >= config.get("first_k_dense_replace", _DENSE_LAYERS) for layer in range(config["num_hidden_layers"])]


def _requires(hf: Any) -> dict[str, tuple[object, object]]:
    return deepseek.requires(hf) | {"indexer_types[0]": (hf.indexer_types[0], "full")}


def _stage_starts(hf: Any) -> list[int]:
    """A layer that borrows its sparse attention's index must be on the stage that computes it."""
    return [layer for layer, kind in enumerate(hf.indexer_types) if kind == "full" or layer == 0]


def _check_served(name: str, config: Config) -> None:
    routed, first = _routed_layers(config), config.get("first_k_dense_replace", _DENSE_LAYERS)
    if routed != [layer >= first for layer in range(len(routed))]:
        raise InputError(
            f"SGLang gives experts to every layer from first_k_dense_replace = {first} on, and the mlp_layer_types of "
            f"{name} differ: correct its config.json, or {USE_EMBEDDED}"
        )


def _check_served_on_gpu(name: str, config: Config) -> None:
    if (size := config.get("index_head_dim", _SERVED_INDEX_HEAD_DIM)) != _SERVED_INDEX_HEAD_DIM:
        raise InputError(
            f"on a GPU, SGLang's sparse attention needs an index_head_dim of {_SERVED_INDEX_HEAD_DIM}, and {name} has "
            f"{size}: set model.device=cpu, or {USE_EMBEDDED}"
        )


FAMILIES = (
    Family(
        "glm_moe_dsa",
        "GLM-5",
        requires=_requires,
        stage_starts=_stage_starts,
        per_layer_keys=("indexer_types", "index_topk_pattern", "moe_layer_freq"),
        mtp_layers=1,
        serving=Serving(
            keys=deepseek.ROUTING | _INTERLEAVED,
            overrides=lambda config: _INTERLEAVED,
            check=_check_served,
            check_on_gpu=_check_served_on_gpu,
        ),
    ),
)
