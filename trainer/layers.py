"""Our linears, norms and experts, in the shapes that Megatron's spec provider expects."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from policy.experts import RoutedExperts

LATENT_NORM_EPS = 1e-6  # transformers builds MLA's two norms with its default, not with rms_norm_eps.


def _add_loras(y: Tensor, x: Tensor, loras: nn.ModuleList) -> Tensor:
    """Megatron fuses gate and up in one linear, which then has a LoRA, or None, for each half of its output."""
    if not loras:
        return y
    if len(loras) == 1:
        return y + loras[0](x)
    parts = zip(y.chunk(len(loras), dim=-1), loras, strict=True)
    return torch.cat([part if lora is None else part + lora(x) for part, lora in parts], dim=-1)


class ColumnLinear(ColumnParallelLinear):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loras = nn.ModuleList()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        y, bias = super().forward(x)
        return _add_loras(y, x, self.loras), bias


class RowLinear(RowParallelLinear):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loras = nn.ModuleList()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        y, bias = super().forward(x)
        return _add_loras(y, x, self.loras), bias


class ReplicatedLinear(nn.Module):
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


class LatentNorm(Norm):
    def __init__(self, *, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(config=config, hidden_size=hidden_size, eps=LATENT_NORM_EPS)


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
        return LatentNorm if for_qk else Norm

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Callable[..., nn.Module]:
        return Experts
