"""The Triton kernel: run in Triton's interpreter, compiled with no driver, and run on a GPU where there is one."""

import os
import subprocess
import sys
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from nibble.policy.layers.kernel_check import check_product, random_stack
from nibble.policy.matmul import TRITON
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.mxfp4 import Mxfp4Stack
from nibble.policy.quant.nvfp4 import Nvfp4Stack
from tests.support.models.oracle import decode_nvfp4
from tests.support.models.stacks import stack_of_parts
from tests.support.paths import ROOT

pytest.importorskip("triton")

SHAPES = [
    *(("nvfp4", shape) for shape in [(1, 16), (21, 48), (130, 144)]),
    *(("nf4", shape) for shape in [(3, 128), (20, 48), (132, 144), (8, 24), (16, 100), (64, 33), (192, 1)]),
    *((form, shape) for form in ("mxfp4", "int4") for shape in [(21, 32), (70, 96)]),
]
COUNTS = [[1, 0, 17, 0, 2], [0, 129, 0, 32, 33], [0, 0, 0, 0, 0]]


def stack_of(form, experts, shape, variant=()):
    return random_stack(form, experts, shape, torch.Generator().manual_seed(0), variant)


def matches_the_portable_path(device="cpu", dtype=torch.float32, tolerance=1e-5):
    torch.manual_seed(0)
    for form, shape in SHAPES:
        stack = stack_of(form, 5, shape)
        dense = [stack.matrix(expert).double() for expert in range(5)]
        stack.to(device).matmul = TRITON
        for counts in COUNTS:
            rows = torch.randn(shape[1], sum(counts), dtype=dtype).T.requires_grad_()  # Not contiguous.
            upstream = torch.randn(sum(counts), shape[0], dtype=dtype)
            found = stack(rows.to(device), counts).cpu()
            expected = torch.cat([x @ w.T for x, w in zip(rows.double().split(counts), dense, strict=True)]).to(dtype)
            gradients = [torch.autograd.grad(result, rows, upstream)[0] for result in (found, expected)]
            for ours, theirs in [(found, expected), gradients]:
                largest = theirs.abs().max().item() if len(theirs) else 0
                torch.testing.assert_close(ours, theirs, atol=tolerance * largest, rtol=0)


def decodes_every_code_under_every_scale_exactly(device="cpu"):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(0x7F, 1)
    scales = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    crossing, odd = stack_of("nf4", 1, (20, 112)), stack_of("nf4", 1, (64, 33))
    mxfp4 = Mxfp4Stack(codes[:1].repeat(1, 241, 1, 2), torch.arange(241, dtype=torch.uint8).view(1, -1, 1))
    variants = (32, torch.bfloat16), (128, torch.float16), (64, torch.float32)
    for stack, expected in [
        *((stack, stack.matrix(0)) for stack in [mxfp4, *(stack_of("int4", 1, (20, 256), one) for one in variants)]),
        (Nvfp4Stack(codes[None], scales[None], torch.tensor([0.25])), decode_nvfp4(codes, scales, 0.25)),
        (crossing, crossing.matrix(0)),
        (odd, odd.matrix(0)),
    ]:
        stack.to(device).matmul = TRITON
        n_out, n_in = expected.shape
        assert stack(torch.eye(n_in, device=device), [n_in]).T.cpu().equal(expected)
        assert stack.multiply(torch.eye(n_out, device=device), [n_out], transpose=False).cpu().equal(expected)


def reaches_an_expert_beyond_two_gigabytes(device="cpu"):
    """Only the last expert's bytes are touched, so on a CPU the others take no memory."""
    from nibble.policy.kernels.gpu import triton_grouped

    experts = 2**31 // 4096 + 2
    for form in FORMATS:
        last = stack_of(form, 1, (64, 128)).to(device)
        parts = [part.new_empty(experts, *part.shape[1:]) for part in last.parts()]
        for part, value in zip(parts, last.parts(), strict=True):
            part[-1] = value[0]
        stack = stack_of_parts(form, parts, (64, 128))
        # As a stack of one expert, since the table of spans is otherwise sized for all of them.
        rows, spans = torch.eye(128, device=device)[:3], [(experts - 1, 0, 3)]
        found = triton_grouped.multiply(form, last.shape, stack.parts(), rows, spans, transpose=True)
        torch.testing.assert_close(found, last.matrix(0).T[:3])


def multiplies_by_one_matrix_as_a_dense_linear_does(device="cpu"):
    for form in FORMATS:
        stack, rows = stack_of(form, 1, (70, 64)), torch.randn(35, 64)
        expected = rows @ stack.matrix(0).T
        stack.to(device).matmul = TRITON
        torch.testing.assert_close(stack(rows.to(device), [35]).cpu(), expected, atol=1e-4, rtol=1e-4)


def passes_the_start_up_check(device="cpu"):
    for form in FORMATS:
        check_product(TRITON, form, (32, 64), torch.float32, torch.device(device))


BEHAVIOURS = [
    matches_the_portable_path,
    multiplies_by_one_matrix_as_a_dense_linear_does,
    decodes_every_code_under_every_scale_exactly,
    reaches_an_expert_beyond_two_gigabytes,
    passes_the_start_up_check,
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "behaviours",
    [pytest.param(BEHAVIOURS[:2], marks=pytest.mark.slow, id="every shape"), pytest.param(BEHAVIOURS[2:], id="others")],
)
def test_the_kernel_is_right_in_the_interpreter(behaviours):
    """In fp32, as the interpreter's bf16 `tl.dot` is wrong. Triton reads the variable when it is imported."""
    script = f"from {__name__} import *\n" + "".join(f"{behaviour.__name__}()\n" for behaviour in behaviours)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("behaviour", BEHAVIOURS)
def test_the_kernel_is_right_on_a_gpu(behaviour):
    behaviour("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1.5e-2), (torch.float16, 2e-3)])
def test_the_kernel_is_right_on_a_gpu_in_16_bits(dtype, tolerance):
    matches_the_portable_path("cuda", dtype, tolerance)


@pytest.mark.parametrize(("dtype", "device"), [(torch.float64, "cpu"), (torch.float32, "meta")])
def test_rows_of_another_type_or_device_are_refused(dtype, device):
    stack = stack_of("nvfp4", 1, (16, 16))
    stack.matmul = TRITON
    with pytest.raises(ValueError, match="expected bf16, fp16 or fp32 rows on the experts' device"):
        stack(torch.zeros(1, 16, dtype=dtype, device=device), [1])


def compiled_for(capability, kernel, *tensors, **arguments):
    """Everything that a launch does, short of loading the kernel onto a GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with mock.patch.object(jit, "driver", SimpleNamespace(active=driver)):
        return kernel.warmup(*tensors, grid=(1,), **arguments)


def compiled(capability, form, shape, dtype, count, transpose, experts=64, variant=()):
    """For experts of `count` rows."""
    from nibble.policy.kernels.gpu.triton_grouped import grouped_product, launch_of

    rows, result = (torch.empty(experts * count, n, dtype=dtype) for n in (shape[::-1] if transpose else shape))
    spans = [(expert, stop - count, stop) for expert, stop in enumerate(accumulate([count] * experts))]
    parts = stack_of(form, 1, (64, shape[1]), variant).parts()
    _, arguments = launch_of(form, (experts, *shape), parts, rows, result, spans, transpose)
    return compiled_for(capability, grouped_product, **arguments)


@pytest.fixture
def _private_triton_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.slow
@pytest.mark.usefixtures("_private_triton_cache")
@pytest.mark.parametrize("transpose", [True, False], ids=["forward", "input gradient"])
@pytest.mark.parametrize("form", ["nvfp4", "nf4"])
@pytest.mark.parametrize(
    ("capability", "instruction", "shared_kib"), [(80, "mma.sync", 99), (90, "wgmma", 227), (100, "tcgen05.mma", 227)]
)
def test_the_kernel_compiles_in_bf16_for_tensor_cores(capability, instruction, shared_kib, form, transpose):
    many, few = (compiled(capability, form, (2048, 6144), torch.bfloat16, count, transpose) for count in (200, 1))
    assert instruction in many.asm["ptx"] and "mma." in few.asm["ptx"]
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= 1024 * shared_kib for kernel in (many, few))


@pytest.mark.slow
@pytest.mark.usefixtures("_private_triton_cache")
@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize(
    ("form", "shape", "dtype"),
    [("nvfp4", (21, 48), torch.float16), ("nf4", (64, 33), torch.bfloat16), ("nvfp4", (2048, 6144), torch.float32)],
)
def test_odd_shapes_and_other_types_compile_and_none_uses_tf32(capability, form, shape, dtype):
    kernel = compiled(capability, form, shape, dtype, 200, transpose=True)
    assert kernel.asm["cubin"] and "tf32" not in kernel.asm["ptx"]


@pytest.mark.slow
@pytest.mark.usefixtures("_private_triton_cache")
@pytest.mark.parametrize(("capability", "instruction"), [(90, "wgmma"), (100, "tcgen05.mma")])
@pytest.mark.parametrize(
    ("form", "shape", "experts", "variant"),
    [
        ("mxfp4", (2880, 1440), 32, ()),
        ("int4", (2048, 7168), 64, ()),
        ("int4", (250_000, 2048), 1, (128, torch.float16)),
    ],
    ids=["gpt-oss", "kimi", "a head"],
)
def test_mxfp4_and_int4_compile_in_bf16_for_tensor_cores(capability, instruction, form, shape, experts, variant):
    forward, backward, few = (
        compiled(capability, form, shape, torch.bfloat16, count, transpose, experts, variant)
        for count, transpose in [(200, True), (200, False), (1, True)]
    )
    assert instruction in forward.asm["ptx"] and instruction in backward.asm["ptx"] and "mma." in few.asm["ptx"]
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= 1024 * 227 for kernel in (forward, backward, few))
