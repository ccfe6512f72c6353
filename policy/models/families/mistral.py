"""Mistral and Ministral, which are dense, and Mixtral. Some have a sliding window."""

from nibble.policy.models.family import Config, Family, Serving


def _scaled_from(config: Config) -> Config:
    """SGLang looks for it outside `rope_parameters`."""
    return {key: config["rope_parameters"].get(key) for key in ["original_max_position_embeddings"]}


def _plain_heads(config: Config) -> Config:
    return {"head_dim": config["head_dim"] and config["hidden_size"] // config["num_attention_heads"]}


_AS_MISTRAL = Serving(overrides=lambda config: {"architectures": ["MistralForCausalLM"]})

FAMILIES = (
    Family("mistral", "Mistral", wrappers=("mistral3",), windows="every_layer"),
    Family("ministral", "Ministral", windows="by_layer_type", serving=_AS_MISTRAL),
    Family(
        "ministral3",
        "Ministral 3",
        wrappers=("mistral3",),
        windows="every_layer",
        serving=Serving(overrides=_scaled_from),
    ),
    Family(
        "mixtral",
        "Mixtral",
        windows="every_layer",
        stored_names={".mlp.": ".block_sparse_moe."},
        expert_projections=("w1", "w3", "w2"),
        serving=Serving(assumes=_plain_heads),
    ),
)
