"""Choosing a matmul, and the check that it must pass first."""

import copy
import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nibble
from nibble.core.errors import CheckFailed, InputError
from nibble.policy import matmul
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base
from nibble.policy.kernels.cpu import jobs
from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.layers.kernel_check import check_lora, check_product, random_stack
from nibble.policy.layers.lora import Lora
from nibble.policy.matmul import checked_matmul, use_matmul
from nibble.policy.names import PROJECTIONS
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.stacks import NUMBA, PORTABLE, DenseStack, Matmul, PackedStack
from nibble.policy.settings import ModelSettings

CPU = torch.device("cpu")


def base_in(quant):
    return Base(prepare_base(ModelSettings(base="tiny-glm", quant=quant)))


def mixed_base():
    """All that the choice reads of a base."""
    tensors = {
        "model.layers.0.mlp.experts.gate_proj.weight": ((4, 96, 160), "mxfp4"),
        "model.layers.0.mlp.experts.gate_proj.bias": ((4, 96), None),
        "model.layers.0.linear_attn.conv1d.weight": ((64, 1, 4), None),
        "model.layers.0.self_attn.q_proj.weight": ((7, 160), "int4"),
        "lm_head.weight": ((250_000, 2048), "nvfp4"),
    }
    formats = {name: form for name, (_, form) in tensors.items() if form}
    return SimpleNamespace(shapes={name: shape for name, (shape, _) in tensors.items()}, formats=formats)


def stack_of(form="nvfp4", experts=2, shape=(32, 64), variant=()):
    return random_stack(form, experts, shape, torch.Generator().manual_seed(0), variant)


def spoiled(spoil, direction):
    def product(stack, rows, spans, transpose):
        result = NUMBA.product(stack, rows, spans, transpose)
        if transpose == direction:
            spoil(result)
        return result

    return Matmul("spoiled", product)


@pytest.fixture(autouse=True)
def _nothing_has_passed(monkeypatch):
    monkeypatch.setattr(matmul, "_passed", set())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("quant", ["nvfp4", "nf4", "none"])
def test_a_cpu_gets_numba_unless_the_portable_path_is_asked_for(quant, dtype):
    base = base_in(quant)
    assert [checked_matmul(name, base, dtype, CPU).name for name in ("auto", "portable")] == ["numba", "portable"]


def test_the_choice_reaches_every_stack(monkeypatch):
    model = nibble.load("tiny-glm")
    ids = torch.arange(12)[None]
    expected = model(ids).logits
    use_matmul(model, PORTABLE)
    monkeypatch.delattr(cpu, "fused_multiply")
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_unquantized_experts_leave_the_cpu_kernel_too(monkeypatch):
    layer = RoutedExperts({projection: DenseStack(torch.ones(1, 1, 1)) for projection in PROJECTIONS})
    use_matmul(layer, PORTABLE)
    monkeypatch.delattr(cpu, "run_experts")
    one = torch.ones(1, 1)
    torch.testing.assert_close(layer(one, torch.tensor([[0]]), one), F.silu(one))


@pytest.mark.parametrize(
    ("kernel", "quant"),
    [("dequantize", "nvfp4"), *itertools.product(["fused_multiply", "run_experts"], ["nvfp4", "none"])],
)
def test_a_wrong_cpu_kernel_stops_the_start(monkeypatch, kernel, quant):
    right = getattr(cpu, kernel)

    def wrong(*arguments):
        right(*arguments)
        arguments[-1][0] *= 1.01

    monkeypatch.setattr(cpu, kernel, wrong)
    with pytest.raises(CheckFailed, match=r"numba kernel's .* set model\.matmul=portable"):
        checked_matmul("auto", base_in(quant), torch.float32, CPU)
    checked_matmul("portable", base_in(quant), torch.float32, CPU)


@pytest.mark.parametrize(
    ("kind", "form"), [(jobs.NVFP4, "nvfp4"), (jobs.MXFP4, "mxfp4"), (jobs.INT4_BF16, "int4"), (jobs.INT4_FP16, "int4")]
)
def test_each_format_of_a_mixed_base_is_checked_in_dense_layers_too(monkeypatch, kind, form):
    right = cpu.dequantize

    def wrong(packed, expert, top, out):
        right(packed, expert, top, out)
        out *= 1.01 if packed.kind == kind else 1

    assert checked_matmul("auto", mixed_base(), torch.float32, CPU) is NUMBA
    monkeypatch.setattr(cpu, "dequantize", wrong)
    with pytest.raises(CheckFailed, match=f"for {form}"):
        checked_matmul("auto", mixed_base(), torch.float32, CPU)


def test_transformer_engine_refuses_a_base_with_other_formats_beside_nvfp4():
    with pytest.raises(InputError, match="has int4 and mxfp4 and nvfp4"):
        checked_matmul("transformer_engine", mixed_base(), torch.bfloat16, CPU)


@pytest.mark.parametrize(("direction", "name"), [(True, "product"), (False, "input gradient")])
@pytest.mark.parametrize(
    "spoil",
    [lambda y: y.mul_(1.05), lambda y: y[-1].zero_(), lambda y: y[0, :1].fill_(torch.nan), lambda y: y[128:].zero_()],
    ids=["5% too large", "last row", "one NaN", "only with many rows"],
)
def test_a_slightly_wrong_kernel_is_caught_even_in_bf16(spoil, direction, name):
    with pytest.raises(CheckFailed, match=f"spoiled kernel's {name} for nf4"):
        check_product(spoiled(spoil, direction), "nf4", (32, 64), torch.bfloat16, CPU)


@pytest.mark.parametrize(("axes", "name"), [(3, "value"), (2, "gradient of A")])
def test_a_wrong_grouped_mm_stops_the_start(monkeypatch, axes, name):
    right = F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda a, b, offs: right(a, b, offs=offs) * (1.1 if b.ndim == axes else 1))
    with pytest.raises(CheckFailed, match=f"grouped LoRA term's {name}"):
        checked_matmul("portable", base_in("nf4"), torch.bfloat16, CPU)


@pytest.mark.parametrize(
    ("name", "quant", "dtype", "capability", "message"),
    [
        ("fast", "nvfp4", torch.bfloat16, None, "use auto, portable or transformer_engine"),
        ("transformer_engine", "nf4", torch.bfloat16, (10, 0), "has nf4: set model.quant=nvfp4"),
        ("transformer_engine", "none", torch.bfloat16, (10, 0), "no 4-bit ones: set model.quant=nvfp4"),
        ("transformer_engine", "nvfp4", torch.bfloat16, None, "is on cpu.*set model.matmul=auto"),
        ("transformer_engine", "nvfp4", torch.bfloat16, (9, 0), "is sm_90.*set model.matmul=auto"),
        ("transformer_engine", "nvfp4", torch.float32, (10, 0), "set model.dtype=bf16"),
    ],
)
def test_an_impossible_choice_is_refused_with_its_mend(monkeypatch, name, quant, dtype, capability, message):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with pytest.raises(InputError, match=message):
        checked_matmul(name, base_in(quant), dtype, "cuda:0" if capability else "cpu")


@pytest.mark.parametrize(
    ("choice", "module", "mend"),
    [
        (matmul.TRITON, "triton_grouped", "install triton"),
        (matmul.TRANSFORMER_ENGINE, "te_fp4", r"install nibble-rl\[transformer-engine\]"),
    ],
)
def test_a_missing_library_is_named_and_nothing_stands_in_for_it(monkeypatch, choice, module, mend):
    monkeypatch.setitem(sys.modules, f"nibble.policy.kernels.gpu.{module}", None)
    with pytest.raises(InputError, match=mend):
        check_product(choice, "nvfp4", (32, 64), torch.bfloat16, CPU)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Makes `kernel` the one that a GPU gets, and this CPU a GPU."""

    def install(kernel):
        monkeypatch.setattr(matmul, "TRITON", kernel)
        monkeypatch.setattr(matmul, "_choose", lambda *unused: kernel)
        monkeypatch.setattr(PackedStack, "uses_cpu_kernels", False)

    return install


def test_a_loaded_model_checks_a_gpu_kernel_before_it_uses_it(as_on_a_gpu):
    model = copy.deepcopy(nibble.load("tiny-glm"))
    as_on_a_gpu(spoiled(lambda y: y.mul_(1.01), direction=False))
    with pytest.raises(CheckFailed, match="input gradient"), torch.inference_mode():
        model(torch.arange(12)[None])


def test_the_check_at_first_use_runs_once_and_disturbs_nothing(as_on_a_gpu, monkeypatch):
    stack, rows, checks = stack_of(), torch.randn(5, 64, requires_grad=True), []
    expected = torch.autograd.grad(stack(rows, [2, 3]).sin().sum(), rows)
    as_on_a_gpu(Matmul("right", NUMBA.product))
    monkeypatch.setattr(matmul, "check_lora", lambda *arguments: checks.append(check_lora(*arguments)))
    use_matmul(stack, matmul.AUTO)
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        total = checkpoint(lambda x: stack(x, [2, 3]).sin().sum(), rows, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(total, rows), expected, atol=0, rtol=0)
    assert len(checks) == 1 and torch.get_rng_state().equal(state)


def test_a_ranks_slice_is_checked_though_the_whole_matrix_has_passed():
    def wrong_on_a_slice(stack, rows, spans, transpose):
        return NUMBA.product(stack, rows, spans, transpose) * (1 if stack.shape[1] == 32 else 2)

    whole, half = stack_of(), stack_of(shape=(16, 64))
    use_matmul(nn.ModuleList([whole, half]), matmul._checking(Matmul("kernel", wrong_on_a_slice)))
    whole(torch.ones(1, 64), [1, 0])
    with pytest.raises(CheckFailed, match=r"\[16, 64\]"):
        half(torch.ones(1, 64), [1, 0])


def test_int4_with_other_scales_is_checked_though_its_shape_has_passed():
    def wrong_in_fp16(stack, rows, spans, transpose):
        return NUMBA.product(stack, rows, spans, transpose) * (2 if stack.scale_dtype == torch.float16 else 1)

    usual, other = stack_of("int4"), stack_of("int4", variant=(64, torch.float16))
    use_matmul(nn.ModuleList([usual, other]), matmul._checking(Matmul("kernel", wrong_in_fp16)))
    usual(torch.ones(1, 64), [1, 0])
    with pytest.raises(CheckFailed, match="int4"):
        other(torch.ones(1, 64), [1, 0])


@pytest.mark.slow
def test_a_cpu_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch
from nibble.policy.layers.kernel_check import check_product
from nibble.policy.matmul import AUTO
check_product(AUTO, "nf4", (8, 16), torch.float32, torch.device("cpu"))"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("quant", ["nvfp4", "nf4"])
def test_a_gpu_gets_triton_and_it_passes(quant, dtype):
    assert checked_matmul("auto", base_in(quant), dtype, "cuda").name == "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("matrix", [(2880, 2880), (1440, 2880), (250_000, 2048)])
def test_triton_passes_in_bf16_at_published_sizes(form, matrix):
    check_product(matmul.TRITON, form, matrix, torch.bfloat16, torch.device("cuda"))


@pytest.mark.gpu
def test_a_model_that_is_moved_to_a_gpu_uses_triton():
    model, ids = nibble.load("tiny-glm"), torch.arange(12)[None]
    expected = model(ids).logits
    torch.testing.assert_close(model.cuda()(ids.cuda()).logits.cpu(), expected, atol=1e-3, rtol=1e-3)
    assert {name for name, *_ in matmul._passed} == {"triton"}


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS)
def test_experts_with_lora_never_make_the_host_wait(form):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("grouped_mm is one kernel only on sm_90 and sm_100")
    experts = RoutedExperts({name: stack_of(form, 3, (64, 64)) for name in PROJECTIONS})
    for name in PROJECTIONS:
        experts.attach(name, Lora(nn.Parameter(torch.randn(3, 4, 64)), nn.Parameter(torch.randn(3, 64, 4)), 1.0))
    use_matmul(experts.to("cuda", torch.bfloat16), matmul.TRITON)
    rows, weights = torch.randn(9, 64, dtype=torch.bfloat16, device="cuda"), torch.ones(9, device="cuda")
    try:
        for mode in ("default", "error"):  # The first pass copies a table.
            torch.cuda.set_sync_debug_mode(mode)
            experts.run_sorted(rows.requires_grad_(), [2, 0, 7], weights).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
