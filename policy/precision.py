"""What `model.dtype` means."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    activations: torch.dtype
    adapter: torch.dtype


PRECISIONS = {
    "auto": Precision(torch.float32, torch.bfloat16),  # bf16 arithmetic is very slow on many CPUs.
    "bf16": Precision(torch.bfloat16, torch.bfloat16),
    "fp32": Precision(torch.float32, torch.float32),
}
