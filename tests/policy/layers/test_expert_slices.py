"""Experts that a CPU runs in slices, against a loop over them in float64."""

from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nibble.policy.layers import experts
from nibble.policy.layers.lora import Lora
from nibble.policy.quant.stacks import DenseStack

COUNTS = [3, 0, 0, 0, 17, 1, 9]
SHAPES = {"gate_proj": (24, 16), "up_proj": (24, 16), "down_proj": (16, 24)}


def looped(weights, factors, rows, routing):
    def project(name, expert, x):
        a, b = (factor.expand(len(COUNTS), -1, -1)[expert] for factor in factors[name])
        return x @ (weights[name][expert].double() + 0.5 * b @ a).T

    parts = [
        project("down_proj", expert, F.silu(project("gate_proj", expert, x)) * project("up_proj", expert, x))
        for expert, x in enumerate(rows.split(COUNTS))
    ]
    return torch.cat(parts) * routing[:, None]


@pytest.mark.parametrize(("slice_bytes", "slices"), [(1, 7), (600, 4), (1000, 3), (1920, 1)])
@pytest.mark.parametrize("owners", [(7, 7), (1, 7), (7, 1)], ids=["own", "shared A", "shared B"])
@pytest.mark.parametrize("megatron", [False, True], ids=["grad", "main_grad"])
def test_slices_give_the_whole_layers_output_and_gradients(monkeypatch, slice_bytes, slices, owners, megatron):
    monkeypatch.setattr(experts, "SLICE_BYTES", slice_bytes)
    torch.manual_seed(0)
    weights = {name: torch.randn(len(COUNTS), *shape) for name, shape in SHAPES.items()}
    layer, doubles = experts.RoutedExperts({name: DenseStack(stack) for name, stack in weights.items()}), {}
    for name, (n_out, n_in) in SHAPES.items():
        pair = torch.randn(owners[0], 8, n_in).bfloat16(), torch.randn(owners[1], n_out, 8).bfloat16()
        layer.attach(name, Lora(*map(nn.Parameter, pair), 0.5))
        doubles[name] = [factor.double().requires_grad_() for factor in pair]
    for factor in layer.parameters() if megatron else ():
        factor.main_grad = torch.zeros(factor.shape)
    inputs = torch.randn(sum(COUNTS), 16, requires_grad=True), torch.rand(sum(COUNTS), requires_grad=True)
    exact_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    calls = []
    layer.stacks[0].register_forward_hook(lambda *_: calls.append(None))

    found, expected = layer.run_sorted(inputs[0], COUNTS, inputs[1]), looped(weights, doubles, *exact_inputs)
    found.square().sum().backward()
    expected.square().sum().backward()

    assert len(calls) == slices
    pairs = [(found, expected), *((ours.grad, exact.grad) for ours, exact in zip(inputs, exact_inputs, strict=True))]
    for ours, exact in zip(layer.parameters(), chain(*doubles.values()), strict=True):
        pairs.append((ours.main_grad if megatron else ours.grad, exact.grad))
    for ours, exact in pairs:
        rounding = 2**-8 if ours.dtype == torch.bfloat16 else 0  # Once, however many slices there are.
        torch.testing.assert_close(ours.double(), exact, atol=1e-5 * exact.abs().max().item(), rtol=rounding)


def test_in_bf16_a_shared_factors_gradient_does_not_depend_on_the_slice_size(monkeypatch):
    torch.manual_seed(0)
    stacks = {name: DenseStack(torch.randn(len(COUNTS), *shape).bfloat16()) for name, shape in SHAPES.items()}
    layer, rows = experts.RoutedExperts(stacks), torch.randn(sum(COUNTS), 16).bfloat16()
    a, b = nn.Parameter(torch.randn(1, 8, 16).bfloat16()), nn.Parameter(torch.randn(len(COUNTS), 24, 8).bfloat16())
    layer.attach("up_proj", Lora(a, b, 0.5))

    def gradient(slice_bytes):
        monkeypatch.setattr(experts, "SLICE_BYTES", slice_bytes)
        return torch.autograd.grad(layer.run_sorted(rows, COUNTS, torch.ones(len(rows))).sum(), a)[0]

    assert torch.equal(gradient(1), gradient(rows.nbytes))
