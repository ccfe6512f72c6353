"""Which of `model.lora.targets` a module belongs to, in any family."""

import re

from nibble.policy.settings import TARGETS, Target

HEAD, EMBEDDING = "lm_head", "model.embed_tokens"

_LAYER = r"model\.layers\.\d+\."
# As a stack, and then as checkpoints store them.
_EXPERTS = r"experts(\.\w+_proj|\.\d+\.\w+)?|(in|out)put_linear"
_PATTERNS: dict[Target, str] = {
    "attention": rf"{_LAYER}(self_attn\.\w+_proj\w*|linear_attn\.(in_proj_\w+|out_proj))",
    "mlp": rf"{_LAYER}(mlp\.\w+_proj|per_layer_input_gate|per_layer_projection)",
    "shared_experts": rf"{_LAYER}mlp\.shared_experts?\.\w+_proj",
    "experts": rf"{_LAYER}(mlp\.|block_sparse_moe\.)?({_EXPERTS})",
    "routers": rf"{_LAYER}((mlp|block_sparse_moe)\.(gate|router(\.layer)?|shared_expert_gate)|router\.proj)",
    "head": HEAD,
    "embeddings": r"model\.(embed_tokens(_per_layer)?|per_layer_model_projection)",
    "indexer": rf"{_LAYER}self_attn\.indexer\.(wq_b|wk|weights_proj)",
}


def pattern_of(target: Target) -> str:
    return _PATTERNS[target]


def any_target_of(module: str) -> Target | None:
    return next((target for target, pattern in _PATTERNS.items() if re.fullmatch(pattern, module)), None)


def target_of(module: str) -> Target | None:
    """Among the default targets, which are the projections of attention and of every kind of MLP."""
    return target if (target := any_target_of(module)) in TARGETS else None


def is_embedding(module: str) -> bool:
    """Its weight is `[in, out]`, and its input is ids."""
    return module.startswith(EMBEDDING)


def learns(target: Target | None) -> bool:
    """The sparse indexer only ranks keys, and a top-k passes no gradient."""
    return target != "indexer"
