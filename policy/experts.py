"""A layer's routed experts: packed SwiGLU MLPs with optional LoRA."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from policy.nvfp4 import Nvfp4Stack

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class RoutedExperts(nn.Module):
    """Stands in for transformers' experts module. The trainer, whose tokens come sorted, calls `run_sorted`."""

    def __init__(self, stacks: dict[str, Nvfp4Stack]) -> None:
        super().__init__()
        self.stacks = nn.ModuleDict(stacks)
        self.loras = nn.ModuleDict()
        self.num_experts = len(stacks["gate_proj"].codes)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        choices = top_k_index.flatten()  # [tokens * top_k]
        order = choices.argsort(stable=True)
        tokens = order // top_k_index.shape[1]
        counts = choices.bincount(minlength=self.num_experts).tolist()
        rows = self.run_sorted(hidden_states.index_select(0, tokens), counts, top_k_weights.flatten()[order])
        return torch.zeros_like(hidden_states).index_add_(0, tokens, rows)

    def run_sorted(self, rows: Tensor, counts: list[int], weights: Tensor) -> Tensor:
        """`rows` is `[sum(counts), hidden]`, sorted by expert; `weights` has the router's weight for each."""
        inner = F.silu(self._project("gate_proj", rows, counts)) * self._project("up_proj", rows, counts)
        return self._project("down_proj", (inner * weights[:, None]).to(rows.dtype), counts)

    def _project(self, name: str, rows: Tensor, counts: list[int]) -> Tensor:
        result = self.stacks[name](rows, counts)
        return result + self.loras[name](rows, counts) if name in self.loras else result
