"""A layer's routed experts: frozen SwiGLU MLPs with optional LoRA."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from policy.lora import Lora
from policy.names import PROJECTIONS
from policy.stacks import Stack


class RoutedExperts(nn.Module):
    """Stands in for transformers' experts module. The trainer, whose tokens come sorted, calls `run_sorted`.

    Its children go by number. Under their usual names, a PEFT target such as `gate_proj` would match them.
    """

    def __init__(self, stacks: dict[str, Stack]) -> None:
        super().__init__()
        self.stacks = nn.ModuleList(stacks[projection] for projection in PROJECTIONS)
        self.loras = nn.ModuleDict()
        self.num_experts = stacks["gate_proj"].shape[0]

    def attach(self, projection: str, lora: Lora) -> None:
        self.loras[str(PROJECTIONS.index(projection))] = lora

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        choices = top_k_index.flatten()  # [tokens * top_k]
        order = choices.argsort(stable=True)
        tokens = order // top_k_index.shape[1]
        # The layer's one sync with the host. bincount would add two more, to check its input.
        counts = choices.new_zeros(self.num_experts).scatter_add_(0, choices, torch.ones_like(choices)).tolist()
        rows = self.run_sorted(hidden_states.index_select(0, tokens), counts, top_k_weights.flatten()[order])
        return torch.zeros_like(hidden_states).index_add_(0, tokens, rows.to(hidden_states.dtype))

    def run_sorted(self, rows: Tensor, counts: list[int], weights: Tensor) -> Tensor:
        """`rows` is `[sum(counts), hidden]`, sorted by expert; `weights` has the router's weight for each."""
        inner = F.silu(self._project(0, rows, counts)) * self._project(1, rows, counts)
        return self._project(2, (inner * weights[:, None]).to(rows.dtype), counts)

    def _project(self, index: int, rows: Tensor, counts: list[int]) -> Tensor:
        result = self.stacks[index](rows, counts)
        return result + self.loras[str(index)](rows, counts) if str(index) in self.loras else result
