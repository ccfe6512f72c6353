"""Where this process computes, and in which types."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    activations: torch.dtype
    adapter: torch.dtype


def model_device() -> torch.device:
    """The GPU that this process was given, if any. Whoever starts the process hides the others."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def precision_of(dtype: str, device_type: str) -> Precision:
    """What `model.dtype` means."""
    if dtype == "fp32":
        return Precision(torch.float32, torch.float32)
    in_bf16 = dtype == "bf16" or device_type != "cpu"  # Many CPUs have no bf16 instructions.
    return Precision(torch.bfloat16 if in_bf16 else torch.float32, torch.bfloat16)
