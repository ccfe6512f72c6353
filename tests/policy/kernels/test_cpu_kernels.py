"""The kernels that decoding runs on: a whole expert layer, and a linear with its LoRA, each in one call."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nibble.policy.kernels.cpu import avx512
from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.layers.cpu_linear import FUSED_MAX_ROWS, CpuLinear
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.layers.lora import Lora
from nibble.policy.names import PROJECTIONS
from tests.policy.kernels.test_stacks import any_stack, random_int4, random_mxfp4, random_nvfp4
from tests.support.commands import Command

EXPERTS = 5


@pytest.fixture(autouse=True)
def _without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["vector", "fallback"])
def path(request, monkeypatch):
    if request.param == "vector" and not cpu.HAS_VECTOR_PATH:
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(cpu, "HAS_VECTOR_PATH", request.param == "vector")


def random_lora(a_shape, b_shape, dtype=torch.bfloat16):
    return Lora(*(nn.Parameter(torch.randn(shape).to(dtype) / 4) for shape in (a_shape, b_shape)), 0.7)


def make_layer(make, hidden, inner, adapted=PROJECTIONS, shared=False):
    """And each projection's merged weights, in float64."""
    shapes = dict(zip(PROJECTIONS, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
    made = {projection: make(EXPERTS, *shape) for projection, shape in shapes.items()}
    layer = RoutedExperts({projection: stack for projection, (stack, _) in made.items()})
    merged = {projection: dense.double() for projection, (_, dense) in made.items()}
    for projection in adapted:
        (n_out, n_in), is_down = shapes[projection], projection == "down_proj"
        a_count, b_count = (1 if shared and is_outer else EXPERTS for is_outer in (not is_down, is_down))
        layer.attach(projection, lora := random_lora((a_count, 3, n_in), (b_count, n_out, 3)))
        merged[projection] += 0.7 * lora.b.double() @ lora.a.double()
    return layer, merged.values()


def routed(tokens, hidden):
    weights, choices = torch.rand(tokens, EXPERTS).topk(2)
    return torch.randn(tokens, hidden), choices, weights


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert ((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all()


@any_stack
@pytest.mark.parametrize(("adapted", "shared"), [((), 0), (("up_proj",), 0), (PROJECTIONS, 0), (PROJECTIONS, 1)])
@pytest.mark.parametrize("tokens", [1, 3, 23])
def test_a_layer_in_one_call_matches_the_formula(path, monkeypatch, make, adapted, shared, tokens):
    monkeypatch.delattr(RoutedExperts, "run_sorted")  # The other way to run it.
    hidden, inner = (160, 96) if make in (random_mxfp4, random_int4) else (80, 48)
    layer, (gate, up, down) = make_layer(make, hidden, inner, adapted, shared)
    x, choices, weights = routed(tokens, hidden)
    gated, linear = (torch.einsum("tkih,th->tki", matrix[choices], x.double()) for matrix in (gate, up))
    expected = torch.einsum("tkhi,tki,tk->th", down[choices], F.silu(gated) * linear, weights.double())
    assert_near(layer(x, choices, weights), expected)


@pytest.mark.parametrize("choice", [-1, EXPERTS])
def test_an_expert_that_the_layer_lacks_is_refused(choice):
    with pytest.raises(IndexError, match="does not have"):
        make_layer(random_nvfp4, 16, 16)[0](torch.ones(1, 16), torch.tensor([[0, choice]]), torch.ones(1, 2))


def make_linear(n_out, n_in, dtype, lora_dtype):
    linear = CpuLinear(n_in, n_out)
    linear.weight.data = linear.weight.to(dtype)
    linear.lora = lora_dtype and random_lora((5, n_in), (n_out, 5), lora_dtype)
    return linear


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 9, FUSED_MAX_ROWS + 1])
@pytest.mark.parametrize(("n_out", "n_in"), [(1, 3), (29, 77), (64, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lora_dtype", [None, torch.bfloat16, torch.float16])  # The kernel cannot read the last.
def test_a_linear_matches_the_formula(rows, n_out, n_in, dtype, lora_dtype):
    linear, x = make_linear(n_out, n_in, dtype, lora_dtype), torch.randn(n_in, rows).T[None]
    weight = linear.weight.double() + (0.7 * linear.lora.b.double() @ linear.lora.a.double() if lora_dtype else 0)
    torch.testing.assert_close(linear(x), F.linear(x.double(), weight, linear.bias.double()).float())


def test_no_bit_depends_on_the_number_of_threads(path):
    layer, linear = make_layer(random_nvfp4, 512, 256)[0], make_linear(1001, 512, torch.bfloat16, torch.bfloat16)
    inputs, before, results = routed(7, 512), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append((layer(*inputs), linear(inputs[0]), layer.stacks[0](inputs[0], [1, 0, 2, 4, 0])))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.skipif(not avx512.is_supported(), reason="the other tests have run the AVX2 kernels")
@pytest.mark.slow
def test_the_avx2_kernels_pass_on_a_processor_that_would_choose_avx512(tmp_path):
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    arguments = __file__, Path(__file__).with_name("test_stacks.py"), "-k", "vector or test_a_linear or avx512"
    command = Command(*arguments, program=(sys.executable, "-m", "pytest"), env=os.environ | haswell).finish()
    assert " passed, 1 skipped" in command.stdout
