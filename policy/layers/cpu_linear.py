"""The embedded engine's linears and norms on a CPU, where decoding is bound by reading the weights and by Python."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from nibble.policy.kernels.cpu import products as cpu

FUSED_MAX_ROWS = 64  # With more, BLAS makes up for widening the weights.
_WIDENED_AT_ONCE = 2**21


class CpuLinear(nn.Linear):
    """Computes in fp32, with no gradient. For a few rows, the product and the LoRA term are one call."""

    lora: Any

    def forward(self, x: Tensor) -> Tensor:
        count, fits = x.shape[:-1].numel(), x.dtype == torch.float32 and x.shape[-1] == self.in_features
        # The kernel checks nothing.
        if 0 < count <= FUSED_MAX_ROWS and fits and (projection := cpu.once_if_steady(self._projection)):
            result = x.new_empty(*x.shape[:-1], self.out_features)
            cpu.fused_multiply(projection, [(0, 0, count)], x.contiguous(), result)
        else:
            lines = 1 + _WIDENED_AT_ONCE // self.in_features
            parts = [F.linear(x, part.float()) for part in self.weight.split(lines)]
            result = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
            result = result.add_(self.lora(x)) if self.lora else result
        return result if self.bias is None else result.add_(self.bias)

    def _projection(self) -> tuple[cpu.Matrices, ...]:
        """Empty if the kernel cannot read it."""
        own = cpu.Matrices.of(self.weight), *(self.lora.matrices() if self.lora else ())
        return (*own, *cpu.NO_LORA)[:3] if all(one.kind for one in own) else ()


def use_cpu_linears(model: Any) -> None:
    """For a model in fp32 with no adapter yet. Weights that bf16 holds exactly are kept in it, at half the bytes."""
    embedding = model.model.embed_tokens
    for linear in model.modules():
        if type(linear) is nn.Linear:
            linear.__class__, linear.lora = CpuLinear, None  # type: ignore[assignment]
            # An embedding that scales its rows does so in its weight's type.
            is_scaled = linear.weight is embedding.weight and type(embedding) is not nn.Embedding
            if not is_scaled and (narrow := linear.weight.bfloat16()).equal(linear.weight):
                linear.weight.data = narrow
    # It may be tied to the head.
    embedding.register_forward_hook(lambda embedding, ids, rows: rows.float())


def use_one_call_norms(model: nn.Module) -> None:
    """For a model in fp32. Only for the RMS norms whose code is Llama's: Gemma's, for one, adds 1 to its weight."""
    llama = LlamaRMSNorm.forward.__code__
    for norm in model.modules():
        code = getattr(type(norm).forward, "__code__", None)
        if code and all(getattr(code, key) == getattr(llama, key) for key in ("co_code", "co_names", "co_consts")):
            weight: Any = norm.weight
            eps: Any = norm.variance_epsilon
            norm.forward = partial(F.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)
