"""Choosing how the 4-bit experts are multiplied. No choice is used before it has agreed with the portable path."""

import importlib
from collections.abc import Mapping
from types import ModuleType

import torch
from torch import Tensor, nn

from policy.base import Base
from policy.cuts import Cut, shape_of
from policy.errors import InputError
from policy.kernels.avx2 import GROUP
from policy.kernels.check import check_layer, check_linear, check_lora, check_product
from policy.kernels.cpu import Span
from policy.stacks import NUMBA, PORTABLE, Matmul, PackedStack, Stack

__all__ = ["AUTO", "Matmul", "checked_matmul", "use_matmul"]

_FP4_MULTIPLE = 32  # cuBLAS wants rows of a multiple of 16 bytes.
_BLACKWELL = 10
_ANY_MATRIX = (27, 43)

# A GPU kernel is compiled anew for each of these, so each is checked: a rank's slice is not the base's shape.
_passed: set[tuple[str, str, tuple[int, ...], torch.dtype, torch.device]] = set()


def checked_matmul(
    name: str, base: Base, dtype: torch.dtype, device: torch.device | str, share: Mapping[str, Cut] | None = None
) -> Matmul:
    """What `model.matmul` means here, for activations of `dtype`. It reads no weights: call it before the load."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    shapes = {name: shape_of(cut) for name, cut in share.items()} if share else base.shapes
    stacks = {stack: shape[1:] for stack, shape in shapes.items() if len(shape) == 3}
    packed = sorted({matrix for stack, matrix in stacks.items() if base.is_packed(stack)})
    form = base.source.scheme.four_bit_format if any(map(base.is_packed, base.shapes)) else None
    matmul = _choose(name, form, dtype, device)
    if form and matmul is not PORTABLE:
        for matrix in packed:
            _check(matmul, form, matrix, dtype, device)
    if matmul is NUMBA:
        check_linear()
        if not packed:
            check_layer(matmul, None, _ANY_MATRIX)
        elif not any(side % GROUP for side in packed[0]):
            check_layer(matmul, form, packed[0])
    for matrix in sorted(set(stacks.values())):
        check_lora(matrix, dtype, device)
    return _checking(matmul) if device.type == "cuda" and matmul is not PORTABLE else matmul


def use_matmul(model: nn.Module, matmul: Matmul) -> None:
    for module in model.modules():
        if isinstance(module, Stack):
            module.matmul = matmul


def _choose(name: str, form: str | None, dtype: torch.dtype, device: torch.device) -> Matmul:
    if name == "portable":
        return PORTABLE
    if name == "auto":
        return {"cpu": NUMBA, "cuda": TRITON}.get(device.type, PORTABLE)
    if name != "transformer_engine":
        raise InputError(f"model.matmul is {name!r}: use auto, portable or transformer_engine")
    if form != "nvfp4":
        raise _refusal(f"NVFP4 experts, and this base has {form or 'no 4-bit ones'}", "set model.quant=nvfp4")
    if device.type != "cuda":
        raise _refusal(f"a Blackwell GPU, and the model is on {device}", "run on one")
    if (capability := torch.cuda.get_device_capability(device))[0] < _BLACKWELL:
        raise _refusal(f"a Blackwell GPU, and {device} is sm_{capability[0]}{capability[1]}", "run on one")
    if dtype != torch.bfloat16:
        raise _refusal(f"bf16 activations, and they are {dtype}", "set model.dtype=bf16")
    return TRANSFORMER_ENGINE


def _refusal(need: str, mend: str) -> InputError:
    return InputError(f"model.matmul=transformer_engine needs {need}: {mend}, or set model.matmul=auto")


def _check(matmul: Matmul, form: str, matrix: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if matmul is TRANSFORMER_ENGINE and any(side % _FP4_MULTIPLE for side in matrix):
        need = f"experts whose sides are multiples of {_FP4_MULTIPLE}, and they are {list(matrix)} here"
        raise _refusal(need, "use another base or a smaller trainer.etp")
    check_product(matmul, form, matrix, dtype, device)
    _passed.add((matmul.name, form, matrix, dtype, device))


def _is_new(matmul: Matmul, stack: PackedStack, rows: Tensor) -> bool:
    return (matmul.name, stack.form, stack.shape[1:], rows.dtype, rows.device) not in _passed


def _checking(matmul: Matmul) -> Matmul:
    """`matmul`, checked again before it first meets another shape, dtype or device."""

    def product(stack: PackedStack, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
        if _is_new(matmul, stack, rows):
            _check(matmul, stack.form, stack.shape[1:], rows.dtype, rows.device)
        return matmul.product(stack, rows, spans, transpose)

    return Matmul(matmul.name, product, matmul.rounds_rows)


def _by_device(stack: PackedStack, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
    matmul = _choose("auto", stack.form, rows.dtype, rows.device)
    if matmul is TRITON and _is_new(matmul, stack, rows):
        check_lora(stack.shape[1:], rows.dtype, rows.device)
        _check(matmul, stack.form, stack.shape[1:], rows.dtype, rows.device)
    return matmul.product(stack, rows, spans, transpose)


def _with_triton(stack: PackedStack, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
    kernel = _import("triton_grouped", "Triton", "install triton, or set model.matmul=portable")
    return kernel.multiply(stack.shape, stack.parts(), rows, spans, transpose)


def _with_transformer_engine(stack: PackedStack, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
    if not transpose:  # Its own backward would need a columnwise copy of the weights.
        return _with_triton(stack, rows, spans, transpose)
    mend = "install nibble-rl[transformer-engine], or set model.matmul=auto"
    return _import("te_fp4", "Transformer Engine", mend).multiply(stack.parts(), rows, spans)


def _import(kernel: str, library: str, mend: str) -> ModuleType:
    try:
        return importlib.import_module(f"policy.kernels.{kernel}")
    except (ImportError, OSError, RuntimeError, AssertionError) as error:  # The others: a compiled part is missing.
        raise InputError(f"{library} cannot be imported ({error}): {mend}") from error


TRITON = Matmul("triton", _with_triton)
TRANSFORMER_ENGINE = Matmul("transformer_engine", _with_transformer_engine, rounds_rows=True)
AUTO = Matmul("auto", _by_device, uses_cpu_kernels=True)
"""For a model that its user may move: Numba on a CPU, and Triton on a GPU, where it is checked at first use."""
