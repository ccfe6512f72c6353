"""What `model.dtype` means."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    activations: torch.dtype
    adapter: torch.dtype

    def of_weight(self, name: str) -> torch.dtype:
        """What feeds a top-k stays in fp32, as in transformers: rounding it would change the choice."""
        feeds_top_k = name.endswith(("mlp.gate.weight", "e_score_correction_bias", "indexer.weights_proj.weight"))
        return torch.float32 if feeds_top_k else self.activations


PRECISIONS = {
    "auto": Precision(torch.float32, torch.bfloat16),  # bf16 arithmetic is very slow on many CPUs.
    "bf16": Precision(torch.bfloat16, torch.bfloat16),
    "fp32": Precision(torch.float32, torch.float32),
}
