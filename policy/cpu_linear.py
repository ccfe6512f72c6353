"""The embedded engine's linear layers on a CPU, where decoding is bound by reading the weights and by Python."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from policy.kernels import cpu

FUSED_MAX_ROWS = 64  # With more, BLAS makes up for widening the weights.
_WIDENED_AT_ONCE = 2**21


class CpuLinear(nn.Linear):
    """Computes in fp32, with no gradient. For a few rows, the product and the LoRA term are one call."""

    lora: Any

    def forward(self, x: Tensor) -> Tensor:
        weight, lora, count = self.weight, self.lora, x.shape[:-1].numel()
        projection = cpu.Matrices.of(weight), *(lora.matrices() if lora else ())
        fits = x.dtype == torch.float32 and x.shape[-1] == self.in_features  # The kernel checks nothing.
        if 0 < count <= FUSED_MAX_ROWS and fits and all(one.kind for one in projection):
            result = x.new_empty(*x.shape[:-1], self.out_features)
            cpu.fused_multiply(projection + cpu.NO_LORA, [(0, 0, count)], x.contiguous(), result)
        else:
            parts = [F.linear(x, part.float()) for part in weight.split(1 + _WIDENED_AT_ONCE // self.in_features)]
            result = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
            result = result.add_(lora(x)) if lora else result
        return result if self.bias is None else result.add_(self.bias)


def use_cpu_linears(model: Any) -> None:
    """For a model in fp32 with no adapter yet. Weights that bf16 holds exactly are kept in it, at half the bytes."""
    for linear in model.modules():
        if type(linear) is nn.Linear:
            linear.__class__, linear.lora = CpuLinear, None  # type: ignore[assignment]
            if (narrow := linear.weight.bfloat16()).equal(linear.weight):
                linear.weight.data = narrow
    # It may be tied to the head.
    model.model.embed_tokens.register_forward_hook(lambda embedding, ids, rows: rows.float())
