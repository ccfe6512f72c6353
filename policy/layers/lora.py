"""The low-rank term of one projection."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.kernels.grouped_linear import grouped_linear

RoutedTerm = Callable[[Tensor, list[int]], Tensor]


class Lora(nn.Module):
    """`scale * B A x`, with A `[rank, in]` and B `[out, rank]`.

    Routed experts' factors have a leading axis: one entry an expert, or a single one that all share.
    """

    def __init__(self, a: nn.Parameter, b: nn.Parameter, scale: float) -> None:
        super().__init__()
        self.a, self.b, self.scale = a, b, scale

    def forward(self, x: Tensor, counts: list[int] | None = None) -> Tensor:
        """For routed experts, `x` is sorted by expert and `counts` has each one's number of rows."""
        if counts is None:
            return self.expand(self.shrink(x))
        return self.in_slices(x.dtype, [len(counts)])[0](x, counts)

    def in_slices(self, dtype: torch.dtype, sizes: list[int]) -> list[RoutedTerm]:
        """The term for the first `sizes[0]` experts, the next `sizes[1]`, and so on.

        A factor is cast once for them all, so that its gradient is summed before it is rounded.
        """
        factors = _cast(self.a, dtype), _cast(self.b, dtype)
        a, b = ([one] * len(sizes) if 1 in (len(one), len(sizes)) else one.split(sizes) for one in factors)
        return [partial(self._routed, *pair) for pair in zip(a, b, strict=True)]

    def _routed(self, a: Tensor, b: Tensor, x: Tensor, counts: list[int]) -> Tensor:
        return grouped_linear(grouped_linear(x, a, counts) * self.scale, b, counts)

    def shrink(self, x: Tensor) -> Tensor:
        """Tensor parallelism exchanges this, which is far smaller than the input or the output."""
        return F.linear(x, _cast(self.a, x.dtype)) * self.scale

    def expand(self, shrunk: Tensor) -> Tensor:
        return F.linear(shrunk, _cast(self.b, shrunk.dtype))

    def look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The term of an embedding, whose input is one-hot."""
        return self.expand(F.embedding(ids, _cast(self.a, dtype).T) * self.scale)

    def matrices(self) -> tuple[cpu.Matrices, cpu.Matrices]:
        """A and B, as the CPU kernels read them."""
        return cpu.Matrices.of(self.a, self.scale), cpu.Matrices.of(self.b)

    def delta(self, dtype: torch.dtype) -> Tensor:
        """What the term adds to the weight matrix."""
        return _cast(self.b, dtype) @ _cast(self.a, dtype) * self.scale


def set_lora(module: Any, lora: Lora | None) -> None:
    """Of a linear, an embedding or a router. It keeps its class and its name, for other libraries to find."""
    is_wired = hasattr(module, "lora")  # As a `CpuLinear` is, which applies it itself.
    module.lora = lora
    if is_wired:
        return
    if type(module).__name__.endswith("Router"):
        module.forward = partial(_route, module)
    elif isinstance(module, nn.Embedding):
        module.register_forward_hook(_after_embedding)
    else:  # First, since another hook may exchange the output between ranks.
        module.register_forward_hook(_after_linear, prepend=True)


def _after_linear(linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + linear.lora(inputs[0]) if linear.lora else output


def _after_embedding(embedding: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if not embedding.lora:
        return output
    return output + embedding.lora.look_up(inputs[0], output.dtype) * getattr(embedding, "embed_scale", 1)


def _route(router: Any, *inputs: Tensor) -> Any:
    with _AddedToProducts(router.lora) if router.lora else nullcontext():
        return type(router).forward(router, *inputs)


class _AddedToProducts(TorchFunctionMode):
    """A router has no linear to hook: it multiplies by its own weight, and goes on to choose experts."""

    def __init__(self, lora: Lora) -> None:
        super().__init__()
        self._lora = lora

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result + self._lora(args[0]) if func is F.linear else result


def _cast(factor: Tensor, dtype: torch.dtype) -> Tensor:
    if factor.dtype != dtype and hasattr(factor, "main_grad"):
        return _CastKeepingGradient.apply(factor, dtype)
    return factor.to(dtype)


class _CastKeepingGradient(torch.autograd.Function):
    """Adds the gradient straight to Megatron's fp32 buffer.

    Autograd would round it to bf16 first, and the sum would then depend on the split into micro-batches.
    """

    @staticmethod
    def forward(ctx: Any, factor: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.factor = factor
        return factor.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.factor.main_grad.add_(grad)
        ctx.factor.grad_added_to_main_grad = True
        return torch.zeros_like(ctx.factor), None  # DDP's hook runs only if autograd delivers something.
