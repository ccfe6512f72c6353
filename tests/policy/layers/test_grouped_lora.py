"""The LoRA term of routed experts, against a loop over the experts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nibble.policy.layers.lora import Lora

COUNTS = [0, 3, 0, 17, 1, 0]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make(a_experts=6, b_experts=6, rank=8, n_in=16, n_out=24, **options):
    torch.manual_seed(0)
    a, b = torch.randn(a_experts, rank, n_in, **options), torch.randn(b_experts, n_out, rank, **options)
    return Lora(nn.Parameter(a), nn.Parameter(b), 0.5)


def looped(lora, x, counts):
    a, b = (factor.double().expand(len(counts), -1, -1) for factor in (lora.a, lora.b))
    return torch.cat([0.5 * rows @ a[at].T @ b[at].T for at, rows in enumerate(x.double().split(counts))]).to(x.dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("counts", [COUNTS, [0, 0, 1, 0, 0, 0]])
@pytest.mark.parametrize("sizes", [(6, 6, 8, 16, 24), (1, 6, 8, 16, 24), (6, 1, 16, 16, 24), (6, 6, 3, 13, 5)])
def test_the_term_and_its_gradients_match_a_loop(device, dtype, tolerance, counts, sizes):
    lora = make(*sizes, dtype=dtype, device=device)
    x = torch.randn(sizes[3], sum(counts), dtype=dtype, device=device).T.requires_grad_()
    # The gradient of a sum has strides of 0, which grouped_mm does not take.
    found, expected = (
        (term, *torch.autograd.grad(term.sum(), (x, lora.a, lora.b)))
        for term in (lora(x, counts), looped(lora, x, counts))
    )
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=tolerance * theirs.abs().max().item(), rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", [(6, 6), (1, 6), (6, 1), (6, 6, 3)])
def test_with_no_rows_the_term_still_hangs_on_its_input_and_factors(device, sizes):
    lora = make(*sizes, dtype=torch.bfloat16, device=device)
    x = torch.zeros(0, 16, device=device, requires_grad=True)
    term = lora(x, [0] * 6)
    gradients = torch.autograd.grad(term.sum(), (x, lora.a, lora.b))
    assert term.shape == (0, 24) and not any(gradient.any() for gradient in gradients)


def test_every_call_meets_what_the_cuda_kernel_demands(monkeypatch):
    """The demands are those of GroupedMMUtils.h and GroupMMCommon.cuh, most of which a CPU does not enforce."""
    grouped_mm, calls = F.grouped_mm, []

    def strict(left, right, offs):
        assert offs.dtype == torch.int32 and offs.stride() == (1,)
        for operand in (left, right):
            assert operand.data_ptr() % 16 == 0 and all(stride == 1 or stride % 8 == 0 for stride in operand.stride())
        if right.ndim == 2:  # The groups cut the axis that is summed over.
            assert left.stride(0) == right.stride(1) == 1 != left.stride(1)
            assert offs.diff(prepend=offs.new_zeros(1)).min() > 0
        else:
            assert left.stride(1) == 1
        calls.append(right.ndim)
        return grouped_mm(left, right, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", strict)
    lora = make(rank=3, dtype=torch.bfloat16)
    x = torch.randn(1 + sum(COUNTS) * 16, dtype=torch.bfloat16, requires_grad=True)
    lora(x[1:].view(-1, 16), COUNTS).backward(torch.randn(24, sum(COUNTS), dtype=torch.bfloat16).T)
    assert sorted(calls) == [2, 2, 3, 3, 3, 3]


def test_a_shared_factor_works_under_autocast():
    lora, x = make(a_experts=1), torch.randn(sum(COUNTS), 16)
    with torch.autocast("cpu"):
        term = lora(x, COUNTS)
    torch.testing.assert_close(term.float(), looped(lora, x, COUNTS), atol=0.3, rtol=0.02)


@pytest.mark.gpu
def test_an_idle_experts_gradient_is_zero_in_dirty_memory():
    lora = make(rank=16, n_in=2048, n_out=768, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(sum(COUNTS), 2048, dtype=torch.bfloat16, device="cuda")
    dirt = [torch.full_like(factor, torch.nan) for factor in (lora.a, lora.b) * 4]
    del dirt
    lora(x, COUNTS).sum().backward()
    assert not lora.a.grad[[0, 2, 5]].any() and not lora.b.grad[[0, 2, 5]].any()
