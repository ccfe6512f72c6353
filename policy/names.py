"""What a Hugging Face module or tensor name says."""

import re

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def layer_of(name: str) -> int | None:
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def is_routed(name: str) -> bool:
    """Whether a logical tensor has a leading axis of experts: a stack of their matrices, or their biases."""
    return ".experts." in name


def is_stack(name: str) -> bool:
    return is_routed(name) and name.endswith(".weight")


def fused_name(module: str) -> str:
    """transformers' parameter for a routed projection. It holds gate above up."""
    return re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", module)


def factor_name(module: str, letter: str) -> str:
    return f"{module}.lora_{letter}.weight"
