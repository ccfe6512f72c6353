"""The fused sparse attention: in Triton's interpreter, compiled with no driver, and on a GPU where there is one."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from nibble.core.errors import CheckFailed
from nibble.policy.layers import fused_attention, sparse_attention
from nibble.policy.layers.sequences import PackLayout, take
from tests.policy.kernels.test_triton import compiled_for
from tests.policy.test_attention import SCALE, TOP_K, VALUE_DIM, dense, make_inputs, with_gradients
from tests.support.paths import ROOT

pytest.importorskip("triton")

LENGTHS = [21, 1, 8, 19]


def fused(queries, keys, index, lengths, rank=0, ranks=1):
    batches = [batch.striped(rank, ranks) for batch in PackLayout.of(lengths).sequences]
    own, weights = index[0][rank::ranks], index[2][rank::ranks]
    selection = [fused_attention.select_in(one, own, take(index[1], one.keys), weights, TOP_K) for one in batches]
    return fused_attention.attend_in(batches, queries[rank::ranks], keys, VALUE_DIM, SCALE, selection)


def in_stripes(*arguments):
    return torch.stack([fused(*arguments, rank, 7) for rank in range(7)], dim=1).flatten(0, 1)


def matches_the_dense_formula(device="cpu", dtype=torch.float32, tolerance=1e-5):
    """Its first call also makes the start-up checks, which have shared prefixes and several blocks of keys."""
    inputs = make_inputs(sum(LENGTHS), dtype, device)
    expected = with_gradients(dense, [x.cpu().double() for x in inputs], LENGTHS)
    for core in (fused, in_stripes):
        for ours, theirs in zip(with_gradients(core, inputs, LENGTHS), expected, strict=True):
            assert (ours.cpu() - theirs).norm() < tolerance * theirs.norm()


def takes_more_heads_than_a_program_holds():
    torch.manual_seed(0)
    batches = PackLayout.of(torch.tensor([5])).sequences
    inputs, results = [torch.randn(5, *shape, requires_grad=True) for shape in [(70, 40), (40,)]], []
    with mock.patch.object(fused_attention, "check_attention"):
        for core in (fused_attention, sparse_attention):
            output = core.attend_in(batches, *inputs, 33, 0.3, None)
            results.append([output, *torch.autograd.grad(output, inputs, output.detach())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_kernels_are_right_in_the_interpreter():
    """In fp32, as the interpreter's bf16 `tl.dot` is wrong. Triton reads the variable when it is imported."""
    script = f"from {__name__} import *\nmatches_the_dense_formula()\ntakes_more_heads_than_a_program_holds()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=ROOT, check=True)


@pytest.mark.gpu
def test_the_kernels_are_right_on_a_gpu():
    matches_the_dense_formula("cuda", torch.bfloat16, 2e-2)
    fused_attention.check_attention(64, 576, 512, torch.bfloat16, torch.device("cuda"))
    fused_attention.check_indexer(32, 128, torch.bfloat16, torch.device("cuda"))


def test_the_start_up_check_refuses_a_wrong_gradient_and_a_wrong_choice(monkeypatch):
    def attend(batches, queries, keys, value_dim, scale, selection):
        return sparse_attention.attend_in(
            batches, queries, 1.5 * keys - 0.5 * keys.detach(), value_dim, scale, selection
        )

    def select(batch, queries, keys, weights, top_k):
        return sparse_attention.select_in(batch, queries, keys, weights.abs(), top_k)

    monkeypatch.setattr(fused_attention._Attend, "apply", attend)
    monkeypatch.setattr(fused_attention, "_select", select)
    with pytest.raises(CheckFailed, match=r"key gradient for 4 heads.*model\.matmul=portable"):
        fused_attention.check_attention(4, 24, 16, torch.bfloat16, torch.device("cpu"))
    with pytest.raises(CheckFailed, match="chooses other keys"):
        fused_attention.check_indexer(8, 16, torch.bfloat16, torch.device("cpu"))


def compiled(capability, shared, dtype):
    """Forward, backward and the indexer, at GLM-5.2's sizes."""
    from nibble.policy.kernels.gpu import triton_attention as kernels

    (batch,), found = PackLayout.of(torch.tensor([8])).sequences, []
    some, floats, chosen = torch.empty(8, 64, 576, dtype=dtype), torch.empty(8), torch.empty(1, 4, 2048).int()
    for kernel, more in ((kernels.attend, ()), (kernels.attend_backward, (some, some, floats))):
        tables = batch.queries, batch.keys, batch.seen
        _, arguments = kernels.attention_launch(some, 512, tables, chosen, bool(more), shared)
        found.append(compiled_for(capability, kernel, some, some, some, floats, *more, scale=0.1, **arguments))
    index = torch.empty(8, 32, 128, dtype=dtype)
    arguments = kernels.scores_launch(index, batch.queries, 8)[1] | dict(seen=batch.seen, width=8, tie_break=1e-30)
    return [*found, compiled_for(capability, kernels.index_scores, index, floats, index, floats, **arguments)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "instruction", "shared_kib"), [(86, "mma.sync", 99), (90, "wgmma", 227), (100, "tcgen05.mma", 227)]
)
def test_they_compile_in_bf16_for_tensor_cores(tmp_path, monkeypatch, capability, instruction, shared_kib):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    forward, _, indexer = kernels = compiled(capability, 1024 * shared_kib, torch.bfloat16)
    assert instruction in forward.asm["ptx"] and instruction in indexer.asm["ptx"]
    for kernel in kernels:
        assert kernel.asm["cubin"] and "mma." in kernel.asm["ptx"] and kernel.metadata.shared <= 1024 * shared_kib
        assert getattr(kernel.metadata, "tmem_size", 0) <= 512  # Blackwell's columns of tensor memory.
