"""Our linears, norms and experts, in the shapes that Megatron's spec provider expects."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor, nn

from policy.experts import RoutedExperts


def _add_loras(
    y: Tensor, x: Tensor, loras: nn.ModuleList, exchange: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Megatron fuses gate and up in one linear, which then has a LoRA, or None, for each half of its output.

    Under tensor parallelism, what `exchange` does to the linear's input or output is done between A and B.
    """

    def added(part: Tensor, lora: Any) -> Tensor:
        if lora is None:
            return part
        return part + (lora.expand(exchange(lora.shrink(x))) if exchange else lora(x))

    if len(loras) < 2:
        return added(y, loras[0] if loras else None)
    return torch.cat(list(map(added, y.chunk(len(loras), dim=-1), loras)), dim=-1)


class ColumnLinear(ColumnParallelLinear):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loras = nn.ModuleList()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        y, bias = super().forward(x)
        return _add_loras(
            y, x, self.loras, gather_from_sequence_parallel_region if self.sequence_parallel else None
        ), bias


class RowLinear(RowParallelLinear):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loras = nn.ModuleList()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        y, bias = super().forward(x)
        exchange = reduce_scatter_to_sequence_parallel_region if self.sequence_parallel else None
        return _add_loras(y, x, self.loras, exchange), bias


class ReplicatedLinear(nn.Module):
    """Whole on every rank, for that rank's part of the sequence."""

    def __init__(self, n_in: int, n_out: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_out, n_in, dtype=dtype))
        self.loras = nn.ModuleList()

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return _add_loras(F.linear(x, self.weight), x, self.loras), None


class Norm(nn.RMSNorm):
    returns_residual = False

    def __init__(self, *, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)


class Experts(nn.Module):
    """Megatron's dispatcher sorts the tokens by expert. The loader fills in `routed`."""

    routed: RoutedExperts

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        return self.routed.run_sorted(rows, tokens_per_expert.tolist(), weights), None


def residual_add(multiplier: float) -> Callable[[bool, bool], Callable[..., Tensor]]:
    """Megatron's bias-dropout-add, without dropout, and with a multiplier on what a block adds to the residual."""

    def add(output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> Tensor:
        output, bias = output_and_bias
        return residual.add(output if bias is None else output + bias, alpha=multiplier)

    return lambda training, fused: add


class SpecProvider(LocalSpecProvider):
    def column_parallel_linear(self) -> type:
        return ColumnLinear

    def row_parallel_linear(self) -> type:
        return RowLinear

    def linear(self) -> type:
        return ColumnParallelLinear  # MLA accepts only a few classes, by identity. Ours replaces these once built.

    def layer_norm(self, rms_norm: bool = False, for_qk: bool = False, has_residual: bool = False) -> type:
        return Norm

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Callable[..., nn.Module]:
        return Experts
