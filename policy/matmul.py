"""Choosing how the 4-bit experts are multiplied. No choice is used before it has agreed with the portable path."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nibble.core.errors import InputError
from nibble.policy.base.checkpoint import Base
from nibble.policy.cuts import Cut, Shape, shape_of
from nibble.policy.kernels.cpu.avx2 import GROUP
from nibble.policy.kernels.cpu.products import Span
from nibble.policy.kernels.gpu import import_kernel
from nibble.policy.layers.fused_attention import check_attention, check_indexer, suits
from nibble.policy.layers.indexed_attention import ChunkedIndexer, SparseAttention
from nibble.policy.layers.kernel_check import check_layer, check_linear, check_lora, check_product, variants_of
from nibble.policy.layers.packed_linear import PackedLinear
from nibble.policy.names import is_stack
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.stacks import NUMBA, PORTABLE, Matmul, PackedStack, Stack

__all__ = ["AUTO", "Matmul", "checked_matmul", "use_matmul"]

_FP4_MULTIPLE = 32  # cuBLAS wants rows of a multiple of 16 bytes.
_BLACKWELL = 10
_ANY_MATRIX = (27, 43)
_FEW_LINES = 128  # A multiple of every block.


class _Case(NamedTuple):
    """A GPU kernel is compiled anew for each, so each is checked: a rank's slice is not the base's shape."""

    form: str
    matrix: Shape
    dtype: torch.dtype
    device: torch.device
    variant: tuple[Any, ...]

    @staticmethod
    def of(stack: PackedStack, rows: Tensor) -> "_Case":
        return _Case(stack.form, stack.shape[1:], rows.dtype, rows.device, stack.variant)


_passed: set[tuple[str, _Case]] = set()


def checked_matmul(
    name: str, base: Base, dtype: torch.dtype, device: torch.device | str, share: Mapping[str, Cut] | None = None
) -> Matmul:
    """What `model.matmul` means here, for activations of `dtype`. It reads no weights: call it before the load."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    shapes = {name: shape_of(cut) for name, cut in share.items()} if share else base.shapes
    stacks = set(filter(is_stack, shapes))
    packed = {name: (form, shapes[name][-2:]) for name, form in base.formats.items() if name in shapes}
    matmul = _choose(name, set(base.formats.values()), dtype, device)
    if matmul is NUMBA:
        _check_numba(set(packed.values()), {packed[name] for name in stacks & packed.keys()}, dtype)
    elif matmul is not PORTABLE:
        for form, matrix in sorted(set(packed.values())):
            _check(matmul, _Case(form, matrix, dtype, device, variants_of(form, matrix)[0]))
    for matrix in sorted({shapes[name][1:] for name in stacks}):
        check_lora(matrix, dtype, device)
    if suits(dtype, device) and matmul is not PORTABLE and base.anatomy.mixers[0].kind == "sparse_latent":
        config = base.config
        latent, dim = config.kv_lora_rank, config.kv_lora_rank + config.qk_rope_head_dim
        check_attention(config.num_attention_heads, dim, latent, dtype, device)
        check_indexer(config.index_n_heads, config.index_head_dim, dtype, device)
    return _checking(matmul) if device.type == "cuda" and matmul is not PORTABLE else matmul


def use_matmul(model: nn.Module, matmul: Matmul) -> None:
    for module in model.modules():
        if isinstance(module, Stack):
            module.matmul = matmul
        elif isinstance(module, SparseAttention | ChunkedIndexer):
            module.is_portable = matmul is PORTABLE
    for module in model.modules() if matmul.rounds_rows else ():
        if isinstance(module, PackedLinear):  # Only the experts' inputs may be rounded.
            module.stack.matmul = AUTO


def _choose(name: str, forms: set[str], dtype: torch.dtype, device: torch.device) -> Matmul:
    if name == "portable":
        return PORTABLE
    if name == "auto":
        return {"cpu": NUMBA, "cuda": TRITON}.get(device.type, PORTABLE)
    if name != "transformer_engine":
        raise InputError(f"model.matmul is {name!r}: use auto, portable or transformer_engine")
    if forms != {"nvfp4"}:
        found = " and ".join(sorted(forms)) or "no 4-bit ones"
        raise _refusal(f"NVFP4 experts, and this base has {found}", "set model.quant=nvfp4")
    if device.type != "cuda":
        raise _refusal(f"a Blackwell GPU, and the model is on {device}", "run on one")
    if (capability := torch.cuda.get_device_capability(device))[0] < _BLACKWELL:
        raise _refusal(f"a Blackwell GPU, and {device} is sm_{capability[0]}{capability[1]}", "run on one")
    if dtype != torch.bfloat16:
        raise _refusal(f"bf16 activations, and they are {dtype}", "set model.dtype=bf16")
    return TRANSFORMER_ENGINE


def _refusal(need: str, mend: str) -> InputError:
    return InputError(f"model.matmul=transformer_engine needs {need}: {mend}, or set model.matmul=auto")


def _check_numba(packed: set[tuple[str, Shape]], experts: set[tuple[str, Shape]], dtype: torch.dtype) -> None:
    """Each is a format and a matrix. The same code runs for any number of lines, so a few are enough."""
    for form, matrix in sorted({(form, _shortened(matrix)) for form, matrix in packed}):
        for variant in variants_of(form, matrix):
            check_product(NUMBA, form, matrix, dtype, torch.device("cpu"), variant)
    check_linear()
    if not experts:
        check_layer(NUMBA, None, _ANY_MATRIX)
    for form, matrix in dict(sorted(experts, reverse=True)).items():
        block = GROUP if form == "nf4" else FORMATS[form].block  # NF4's blocks may cross lines.
        if not any(side % block for side in matrix):
            check_layer(NUMBA, form, _shortened(matrix))


def _shortened(matrix: Shape) -> Shape:
    n_out, n_in = matrix
    return min(n_out, _FEW_LINES + n_out % _FEW_LINES), n_in


def _check(matmul: Matmul, case: _Case) -> None:
    if matmul is TRANSFORMER_ENGINE and any(side % _FP4_MULTIPLE for side in case.matrix):
        need = f"experts whose sides are multiples of {_FP4_MULTIPLE}, and they are {list(case.matrix)} here"
        raise _refusal(need, "use another base or a smaller trainer.etp")
    check_product(matmul, *case)
    _passed.add((matmul.name, case))


def _checking(matmul: Matmul) -> Matmul:
    """`matmul`, checked again before it first meets another format, shape, dtype or device."""

    def product(stack: PackedStack, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
        if (matmul.name, case := _Case.of(stack, rows)) not in _passed:
            _check(matmul, case)
        return matmul.product(stack, rows, spans, transpose)

    return Matmul(matmul.name, product, matmul.rounds_rows)


def _by_device(stack: PackedStack, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
    matmul = _choose("auto", {stack.form}, rows.dtype, rows.device)
    if matmul is TRITON and (matmul.name, case := _Case.of(stack, rows)) not in _passed:
        if stack.shape[0] > 1:  # One matrix's LoRA is a plain product.
            check_lora(case.matrix, case.dtype, case.device)
        _check(matmul, case)
    return matmul.product(stack, rows, spans, transpose)


def _with_triton(stack: PackedStack, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
    kernel = import_kernel("triton_grouped", "Triton", "install triton, or set model.matmul=portable")
    return kernel.multiply(stack.form, stack.shape, stack.parts(), rows, spans, transpose)


def _with_transformer_engine(stack: PackedStack, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
    if not transpose:  # Its own backward would need a columnwise copy of the weights.
        return _with_triton(stack, rows, spans, transpose)
    mend = "install nibble-rl[transformer-engine], or set model.matmul=auto"
    return import_kernel("te_fp4", "Transformer Engine", mend).multiply(stack.parts(), rows, spans)


TRITON = Matmul("triton", _with_triton)
TRANSFORMER_ENGINE = Matmul("transformer_engine", _with_transformer_engine, rounds_rows=True)
AUTO = Matmul("auto", _by_device, uses_cpu_kernels=True)
"""For a model that its user may move: Numba on a CPU, and Triton on a GPU, where it is checked at first use."""
