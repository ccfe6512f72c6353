"""What a Hugging Face module or tensor name says."""

import re

from policy.settings import Target

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

_PATTERNS: dict[Target, str] = {
    "attention": r"self_attn\.\w+_proj\w*",  # Not the indexer: its top-k passes no gradient.
    "mlp": r"mlp\.\w+_proj",
    "shared_experts": r"mlp\.shared_experts\.\w+_proj",
    # As a stack, and then as checkpoints store them.
    "experts": r"(mlp|block_sparse_moe)\.(experts(\.\w+_proj|\.\d+\.\w+)?|input_linear|output_linear)",
}


def pattern_of(target: Target) -> str:
    return rf"model\.layers\.\d+\.{_PATTERNS[target]}"


def target_of(module: str) -> Target | None:
    return next((target for target in _PATTERNS if re.fullmatch(pattern_of(target), module)), None)


def layer_of(name: str) -> int | None:
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def fused_name(module: str) -> str:
    """transformers' parameter for a routed projection. It holds gate above up."""
    return re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", module)


def factor_name(module: str, letter: str) -> str:
    return f"{module}.lora_{letter}.weight"
