"""Products in bf16 on a processor that lacks its instructions, where torch's own are up to 100 times slower."""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.cache  # The kernels stay for as long as the result lives.
def widen_bf16_products() -> torch.library.Library:
    """For the whole process: sum in fp32 and round the result once, as a GPU does."""
    library = torch.library.Library("aten", "IMPL")
    for name in () if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ("mm", "addmm", "bmm", "_grouped_mm"):
        widened = functools.partial(_multiply, torch.library.get_kernel(f"aten::{name}", "CPU"))
        library.impl(name, widened, "CPU", with_keyset=True, allow_override=True)
    return library


def _multiply(stock: Any, keys: Any, *operands: Tensor, **scalars: float) -> Tensor:
    if not operands[0].dtype == operands[1].dtype == torch.bfloat16:
        return stock.call_boxed(keys, *operands, **scalars)
    widened = (operand.float() if operand.dtype == torch.bfloat16 else operand for operand in operands)
    return stock.call_boxed(keys, *widened, **scalars).bfloat16()
