"""Attention over stored keys, by the CPU's kernel and in torch, against the formula in fp64."""

import numpy as np
import pytest
import torch

from nibble.policy.kernels.cpu.jobs import exp
from nibble.policy.layers import dense_attention
from nibble.policy.layers.cached import CachedPass, KeyStore, Span

SLOTS, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM = 200, 6, 2, 19, 11


def by_the_formula(query, keys, values, sinks):
    keys, values = (x.double().repeat_interleave(HEADS // KEY_HEADS, 1) for x in (keys, values))
    scores = torch.einsum("hd,khd->hk", query.double(), keys) * 0.7
    weights = (scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)).softmax(1)[:, : len(keys)]
    return torch.einsum("hk,khd->hd", weights, values).float()


@pytest.mark.parametrize("uses_kernel", [False, True])
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 7])
def test_ragged_spans_read_their_own_slots_alone(uses_kernel, has_sinks, window, monkeypatch):
    monkeypatch.setattr(dense_attention, "_QUERIES_AT_ONCE", 32)
    monkeypatch.setattr(dense_attention, "working_bytes", lambda device_type: 3000)
    torch.manual_seed(0)
    order, sinks = np.random.default_rng(0).permutation(SLOTS), torch.randn(HEADS) if has_sinks else None
    shapes = [(0, 1, 1), (1, 30, 1), (30, 55, 1), (55, 105, 20), (105, 160, 18), (160, 190, 30)]
    spans = [Span(order[start:stop], new, {}) for start, stop, new in shapes]
    pack = CachedPass(KeyStore(SLOTS), spans, torch.device("cpu"), uses_cpu_kernels=uses_kernel)
    queries = 3 * torch.randn(len(pack.written), HEADS, KEY_DIM)
    keys, values = torch.randn(SLOTS, KEY_HEADS, KEY_DIM), torch.randn(SLOTS, KEY_HEADS, VALUE_DIM)
    keys[order[190:]] = values[order[190:]] = torch.nan

    given = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    options = dict(pack=pack, scaling=0.7, sliding_window=window, s_aux=sinks)
    found = dense_attention._attend_in_pack(None, *given, None, **options)[0][0]
    read = [
        span.slots[: len(span.slots) - back][-(window or SLOTS) :] for span in spans for back in range(span.new)[::-1]
    ]
    expected = [by_the_formula(query, keys[own], values[own], sinks) for query, own in zip(queries, read, strict=True)]
    torch.testing.assert_close(found, torch.stack(expected), atol=2e-5, rtol=0)


def test_the_kernels_exponential_is_as_exact_as_fp32_and_keeps_nan():
    points = np.linspace(-87, 88, 3001, dtype=np.float32)
    assert list(map(exp, points)) == pytest.approx(np.exp(points.astype(float)).tolist(), rel=3e-7, abs=0)
    assert np.isnan(exp(np.float32("nan"))) and exp(np.float32("-inf")) < 1e-37
