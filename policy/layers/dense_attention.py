"""Causal attention with windows and sinks, put so that torch's fused kernels run it, in memory linear in the length.

transformers' attention modules call these functions in place of their own.
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from nibble.policy.kernels.cpu import attention as cpu_attention
from nibble.policy.layers.cached import CachedPass
from nibble.policy.layers.sequences import PackPass, Sequences, take
from nibble.policy.layers.sparse_attention import working_bytes

IN_PACK = "nibble_pack"
_QUERIES_AT_ONCE, _MASK_BYTES = 512, 5  # With a cache. A mask is made of booleans, and the kernel turns it to floats.
_ALIGNMENT = 8  # Of a head's size.
_GROUPED_MAX_DIM = 256  # On a GPU, the kernel that takes grouped keys takes no larger head, and no mask.


def _attend_in_pack(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    *,
    pack: PackPass | CachedPass,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, tokens, dim]` to `[1, tokens, heads, dim]`. Ranks that share the pack share out the heads."""
    if isinstance(pack, CachedPass):
        q, k, v = (x[0].transpose(0, 1) for x in (queries, keys, values))
        options = scaling, sliding_window, s_aux
        outputs = [
            cpu_attention.attend(q, k.contiguous(), v.contiguous(), (batch.queries, batch.keys, batch.seen), *options)
            if pack.is_for_cpu_kernel(batch)
            else _from_cache(batch, q, k, v, *options)
            for batch in pack.key_batches
        ]
        return pack.in_order(outputs)[None], None
    ranks = pack.context
    s_aux = None if s_aux is None else ranks.own_heads(s_aux[None])[0]

    def in_samples(*batches: Tensor) -> Tensor:
        q, k, v = (batch.transpose(1, 2) for batch in batches)
        if sliding_window and sliding_window < q.shape[2]:
            return _in_windows(q, k, v, scaling, sliding_window, s_aux)
        return _attend(q, k, v, scaling, None, s_aux)

    whole = (ranks.by_head(x[0].transpose(0, 1)) for x in (queries, keys, values))
    return ranks.by_token(pack.samples.map(in_samples, *whole))[None], None


def _from_cache(
    batch: Sequences, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    """From `[tokens, heads, dim]` to the same for the flattened queries of `batch`, a few of them at a time."""
    (samples, length), budget = batch.queries.shape, working_bytes(q.device.type)
    width = min(batch.keys.shape[1], (window or math.inf) + _QUERIES_AT_ONCE)
    step = min(length, _QUERIES_AT_ONCE, max(_QUERIES_AT_ONCE // 32, int(budget // (_MASK_BYTES * width))))
    count = max(1, int(budget // (width * (k[0].nbytes + v[0].nbytes + _MASK_BYTES * step))))
    output = q.new_empty(samples, length, q.shape[1], v.shape[2])
    for sample, query in itertools.product(range(0, samples, count), range(0, length, step)):
        group, span = slice(sample, sample + count), slice(query, query + step)
        seen, reach = batch.seen[group, span, None], batch.reach(min(span.stop, length))
        places = torch.arange(min(reach, window + step) if window else reach, device=q.device)[None, None]
        columns = batch.keys[group, :reach]
        if window:
            places = places + (seen[:, :1] - window).clamp(min=0)
            columns = columns.gather(1, places[:, 0].clamp(max=reach - 1))
        mask = (places < seen) & (places >= seen - window) if window else places < seen
        queries = take(q, batch.queries[group, span]).transpose(1, 2)
        keys, values = (take(x, columns).transpose(1, 2) for x in (k, v))
        output[group, span] = _attend(queries, keys, values, scale, mask[:, None], sinks)
    return output.flatten(0, 1)


def _in_windows(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, sinks: Tensor | None) -> Tensor:
    """Each block of `window` queries reads its own keys, and those of the block before."""
    samples, length = len(q), q.shape[2]
    count = math.ceil(length / window)

    def blocks(x: Tensor, before: int) -> Tensor:
        padded = F.pad(x, (0, 0, before, count * window - length))
        return padded.unfold(2, before + window, window).permute(0, 2, 1, 4, 3).flatten(0, 1).contiguous()

    places = torch.arange(2 * window, device=q.device)
    back = places[window:, None] - places
    mask = ((back >= 0) & (back < window)).repeat(samples, count, 1, 1)
    mask[:, 0, :, :window] = False
    output = _attend(blocks(q, 0), blocks(k, window), blocks(v, window), scale, mask.flatten(0, 1)[:, None], sinks)
    return output.unflatten(0, (samples, count)).flatten(1, 2)[:, :length]


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
    """From `[samples, heads, length, dim]` to `[samples, queries, heads, dim]`. With no mask, it is causal."""
    length, value_dim = q.shape[2], v.shape[3]
    if length == 1 and mask is not None and sinks is None and q.shape[1] > k.shape[1]:
        # The heads that share keys go as one head's queries, so that those keys are read once.
        folded = _attend(q[:, :, 0].unflatten(1, (k.shape[1], -1)), k, v, scale, mask, None)
        return folded.transpose(1, 2).flatten(1, 2)[:, None]
    if sinks is not None:
        # A sink is one more key, whose value is zero. It reads a new channel, in which each query holds its score.
        score = (sinks / scale).to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)
        q = F.pad(torch.cat([q, score], dim=3), (0, _ALIGNMENT - 1, int(mask is None), 0))
        k, v = F.pad(k, (0, _ALIGNMENT, 1, 0)), F.pad(v, (0, 0, 1, 0))
        k[:, :, 0, -_ALIGNMENT] = 1
        mask = None if mask is None else F.pad(mask, (1, 0), value=True)
    dim = max(q.shape[3], v.shape[3])  # The fused kernels want one size.
    q, k, v = (F.pad(x, (0, dim - x.shape[3])) if x.shape[3] < dim else x for x in (q, k, v))
    if not q.is_cpu and q.shape[1] > k.shape[1] and (mask is not None or dim > _GROUPED_MAX_DIM):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output[:, :, -length:, :value_dim].transpose(1, 2)


AttentionInterface.register(IN_PACK, _attend_in_pack)
