"""Without bf16 instructions, torch multiplies bf16 many times slower than it widens it and multiplies fp32."""

import torch

_KERNELS = torch.library.Library("aten", "IMPL")


def install() -> None:
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        for name in ("mm", "addmm", "bmm"):
            _widen(name)


def _widen(name: str) -> None:
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")

    def product(keys: torch.DispatchKeySet, *operands: torch.Tensor, **scalars: float) -> torch.Tensor:
        # For one row, widening the weights costs more than it saves.
        if operands[-2].shape[-2] == 1 or {operand.dtype for operand in operands} != {torch.bfloat16}:
            return stock.call_boxed(keys, *operands, **scalars)
        return stock.call_boxed(keys, *(operand.float() for operand in operands), **scalars).bfloat16()

    _KERNELS.impl(name, product, "CPU", with_keyset=True, allow_override=True)
