"""Comparing a way to multiply experts with the portable one, on a small random input."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from nibble.core.errors import CheckFailed
from nibble.policy.kernels.cpu.products import FLOAT_KINDS
from nibble.policy.layers.cpu_linear import CpuLinear
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.layers.lora import Lora
from nibble.policy.names import PROJECTIONS
from nibble.policy.quant import int4, mxfp4, nf4, nvfp4
from nibble.policy.quant.stacks import PORTABLE, DenseStack, Matmul, PackedStack

# Kernels treat few rows an expert differently from many. Each case has an expert with none.
_COUNTS = ([3, 0, 1], [0, 131, 38])
_LARGE, _LARGE_COUNTS = 2**25, ([3], [131])  # Above so many weights, as in a head, one matrix has to do.
_RANKS = (4, 16)  # One that is padded for grouped_mm, and one that is not.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_TF32_TOLERANCE = 5e-3  # LoRA runs on torch's own kernels, which the user may have allowed TF32.


def check_product(
    matmul: Matmul,
    form: str,
    matrix: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    variant: tuple[Any, ...] = (),
) -> None:
    """The product and the input gradient, for experts of the format `form` and the shape `matrix`."""
    cases = _LARGE_COUNTS if math.prod(matrix) > _LARGE else _COUNTS
    with in_isolation(device) as generator:
        stack = random_stack(form, len(cases[0]), matrix, generator, variant).to(device)
        for counts in cases:
            rows, upstream = (_normal(generator, dtype, sum(counts), width).to(device) for width in matrix[::-1])
            rows = _without_ties(rows) if matmul.rounds_rows else rows
            stack.matmul = matmul
            found = stack.multiply(rows, counts, True), stack.multiply(upstream, counts, False)
            rows = _rounded_to_nvfp4(rows) if matmul.rounds_rows else rows
            stack.matmul = PORTABLE
            expected = stack.multiply(rows.double(), counts, True), stack.multiply(upstream.double(), counts, False)
            for name, ours, theirs in zip(("product", "input gradient"), found, expected, strict=True):
                what = f"the {matmul.name} kernel's {name} for {form} experts {list(matrix)}"
                compare(what, ours, theirs, TOLERANCES[dtype], "set model.matmul=portable")


def check_lora(matrix: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """The grouped LoRA term and its three gradients, against a loop over experts."""
    (n_out, n_in), counts = matrix, [*_COUNTS[0], *_COUNTS[1]]
    with in_isolation(device) as generator:
        for rank in _RANKS:
            shapes = (sum(counts), n_in), (len(counts), rank, n_in), (len(counts), n_out, rank)
            x, a, b = (nn.Parameter(_normal(generator, dtype, *shape).to(device) / 4) for shape in shapes)
            upstream = _normal(generator, dtype, sum(counts), n_out).to(device)
            term = Lora(a, b, 0.5)(x, counts)
            found = term, *torch.autograd.grad(term, (x, a, b), upstream)
            each = zip(x.double().split(counts), a.double(), b.double(), strict=True)
            term = torch.cat([0.5 * rows @ down.T @ up.T for rows, down, up in each])
            expected = term, *torch.autograd.grad(term, (x, a, b), upstream.double())
            names = "value", "input gradient", "gradient of A", "gradient of B"
            for name, ours, theirs in zip(names, found, expected, strict=True):
                what = f"the grouped LoRA term's {name} for experts {list(matrix)} at rank {rank}"
                mend = "use another version of torch, or set model.dtype=fp32"
                compare(what, ours, theirs, max(TOLERANCES[dtype], _TF32_TOLERANCE), mend)


def check_layer(matmul: Matmul, form: str | None, matrix: tuple[int, ...]) -> None:
    """A whole layer with LoRA in one call of the CPU kernel. `matrix` is the shape of its gate."""
    with in_isolation(torch.device("cpu")) as generator:
        experts, shapes = len(_COUNTS[0]), [matrix, matrix, matrix[::-1]]
        stacks = [
            random_stack(form, experts, shape, generator)
            if form
            else DenseStack(_normal(generator, torch.float32, experts, *shape))
            for shape in shapes
        ]
        layer = RoutedExperts(dict(zip(PROJECTIONS, stacks, strict=True)))
        for projection, (n_out, n_in) in zip(PROJECTIONS, shapes, strict=True):
            a, b = (_normal(generator, torch.bfloat16, experts, *shape) for shape in ((4, n_in), (n_out, 4)))
            layer.attach(projection, Lora(nn.Parameter(a), nn.Parameter(b), 0.1))
        weights, choices = torch.rand(7, experts, generator=generator).topk(2)
        hidden, results = _normal(generator, torch.float32, len(choices), matrix[1]), []
        for each in (matmul, PORTABLE):
            for stack in stacks:
                stack.matmul = each
            with torch.no_grad():
                results.append(layer(hidden, choices, weights))
        what = f"the {matmul.name} kernel's layer of {form or 'unquantized'} experts {list(matrix)}"
        compare(what, results[0], results[1], TOLERANCES[torch.float32], "set model.matmul=portable")


def check_linear() -> None:
    """The CPU kernel's unquantized products. The sizes leave a remainder in each of its loops."""
    with in_isolation(torch.device("cpu")) as generator, torch.no_grad():
        linear = CpuLinear(43, 27, bias=False, device="meta")
        for dtype, rows in product(FLOAT_KINDS, (1, 6, 7)):
            weight, x = _normal(generator, dtype, 27, 43), _normal(generator, torch.float32, rows, 43)
            linear.weight, linear.lora = nn.Parameter(weight), None
            what, expected = f"the numba kernel's linear of {dtype} weights", x.double() @ weight.double().T
            compare(what, linear(x), expected, TOLERANCES[torch.float32], "set model.matmul=portable")


def variants_of(form: str, matrix: tuple[int, ...]) -> list[tuple[Any, ...]]:
    """Values of `PackedStack.variant` that reach all of the CPU kernels for `form`, the usual one first."""
    if form != "int4":
        return [()]
    return [(int4.BLOCK, torch.bfloat16), (math.gcd(128, matrix[1]), torch.float16), (int4.BLOCK, torch.float32)]


def random_stack(
    form: str, experts: int, matrix: tuple[int, ...], generator: torch.Generator, variant: tuple[Any, ...] = ()
) -> PackedStack:
    """Any codes, under scales that differ between blocks and between experts, on the generator's device."""
    n_out, n_in = matrix
    with generator.device:
        codes = torch.randint(256, (experts, n_out * n_in // 2), dtype=torch.uint8, generator=generator)
        if form == "nf4":
            return nf4.Nf4Stack(codes, torch.rand(experts, n_out * n_in // nf4.BLOCK, generator=generator), matrix)
        if form == "mxfp4":
            scales = torch.randint(
                118, 126, (experts, n_out, n_in // mxfp4.BLOCK), dtype=torch.uint8, generator=generator
            )
            return mxfp4.Mxfp4Stack(codes.view(*scales.shape, -1), scales)
        if form == "int4":
            group, dtype = variant or (int4.BLOCK, torch.bfloat16)
            scales = _normal(generator, dtype, experts, n_out, n_in // group) / 8
            return int4.Int4Stack(codes.view(experts, n_out, -1).view(torch.int32), scales)
        scales = torch.randint(0x7F, (experts, n_out, n_in // nvfp4.BLOCK), dtype=torch.uint8, generator=generator)
        return nvfp4.Nvfp4Stack(codes.view(experts, n_out, -1), scales, torch.linspace(1e-3, 2e-3, experts))


@contextmanager
def in_isolation(device: torch.device) -> Iterator[torch.Generator]:
    """A check may run inside the user's forward pass. It must not touch their random numbers or their checkpointing."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        yield torch.Generator().manual_seed(0)


def _normal(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=dtype)


def _without_ties(rows: Tensor) -> Tensor:
    """Two right ways to round to NVFP4 can differ at a tie, by more than the tolerance.

    The largest number divides every other. Here its mantissa is a prime that no other's has, so no quotient is a tie.
    """
    rows = rows.to(torch.float8_e4m3fn).to(rows.dtype)
    rows[0, 0] = 251 / 32
    return rows


def _rounded_to_nvfp4(rows: Tensor) -> Tensor:
    global_scale = nvfp4.global_scale_for(rows)
    return nvfp4.decode(*nvfp4.encode(rows, global_scale), global_scale)


@torch.no_grad()
def compare(what: str, found: Tensor, expected: Tensor, tolerance: float, mend: str) -> None:
    """The worst row's error against a typical row's size, so that one wrong row is not averaged away."""
    errors, sizes = (part.double().flatten(1).norm(dim=1) for part in (found.double() - expected, expected))
    error = float(errors.max() / sizes.square().mean().sqrt())
    if not error <= tolerance:  # NaN fails too.
        raise CheckFailed(
            f"{what}, in {found.dtype} on {found.device}, is off the portable path's by {error:.2g}, "
            f"where {tolerance:.2g} is allowed: {mend}"
        )
