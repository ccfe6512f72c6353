"""Sparse attention and its indexer's scores in Triton. A query's keys go from memory to the tensor cores, and no copy
of them is stored.

Each kernel takes a padded batch as tables: `rows` and `seen` are `[samples, length]`, and `columns` `[samples, width]`.
The tiles are sized for bf16.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LEAST = 16  # That `tl.dot` takes along any axis.
_LARGE_SHARED_BYTES = 200 * 1024  # Hopper and Blackwell have 227 KB for a program, Ampere 163, and consumer cards 99.
_SIZES = ["length", "width", "first"]


def attention_launch(
    queries: Tensor, value_dim: int, tables: tuple[Tensor, ...], chosen: Tensor | None, is_backward: bool, shared: int
) -> tuple[int, dict[str, Any]]:
    """How many programs to start, and the arguments that both passes take. `shared` is a program's bytes of that."""
    (rows, columns, seen), (_, heads, dim) = tables, queries.shape
    is_large = shared >= _LARGE_SHARED_BYTES
    # Backward holds a gradient for each of the heads and of the keys, which leaves registers for half as many.
    at_once = min(_padded(heads), (32 if is_backward else 64) if is_large else _LEAST)
    return rows.numel() * triton.cdiv(heads, at_once), {
        "rows": rows.contiguous(),
        "columns": columns.contiguous(),
        "seen": seen.contiguous(),
        "chosen": rows.new_empty(1, dtype=torch.int32) if chosen is None else chosen,
        "length": rows.shape[1],
        "width": columns.shape[1],
        "first": rows.shape[1] - (0 if chosen is None else chosen.shape[1]),
        "top_k": _LEAST if chosen is None else chosen.shape[2],
        "N_HEADS": heads,
        "DIM": dim,
        "VALUE_DIM": value_dim,
        "HEADS": at_once,
        "KEYS": 32 if is_large else _LEAST,
        "VALUES": _padded(value_dim),
        "REST": _padded(dim - value_dim),
        "num_warps": 8,
        "num_stages": 2 if is_large else 1,
        "enable_fp_fusion": True,
    }


def scores_launch(queries: Tensor, rows: Tensor, end: int) -> tuple[int, dict[str, Any]]:
    height, keys = 64, 128
    return len(rows) * triton.cdiv(rows.shape[1], height) * triton.cdiv(end, keys), {
        "rows": rows.contiguous(),
        "length": rows.shape[1],
        "end": end,
        "N_HEADS": queries.shape[1],
        "DIM": queries.shape[2],
        "HEIGHT": height,
        "KEYS": keys,
        "DEPTH": _padded(queries.shape[2]),
        "num_warps": 8,
        "num_stages": 2,
        "enable_fp_fusion": True,
    }


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), _LEAST)


@triton.jit(do_not_specialize=["length", "width", "end"])
def index_scores(
    queries: tl.tensor,  # [tokens, N_HEADS, DIM]
    weights: tl.tensor,  # [tokens, N_HEADS]
    keys: tl.tensor,  # [samples, width, DIM]
    scores: tl.tensor,  # fp32 [samples, length, end]
    rows: tl.tensor,
    seen: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    end: tl.tensor,
    tie_break: tl.tensor,
    N_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program sums over the heads for `HEIGHT` queries and `KEYS` keys, so no head's scores reach memory."""
    across, down = tl.cdiv(end, KEYS), tl.cdiv(length, HEIGHT)
    sample = (tl.program_id(0) // (across * down)).to(tl.int64)
    step = tl.program_id(0) // across % down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    place, channel = tl.program_id(0) % across * KEYS + tl.arange(0, KEYS)[None, :], tl.arange(0, DEPTH)
    query, is_query = sample * length + step, step < length
    row = tl.load(rows + query, mask=is_query, other=0)
    at = keys + (sample * width + place) * DIM + channel[:, None]
    k = tl.load(at, mask=(place < end) & (channel[:, None] < DIM), other=0.0)

    total = tl.zeros((HEIGHT, KEYS), tl.float32)
    for head in range(N_HEADS):
        q = tl.load(queries + (row * N_HEADS + head) * DIM + channel[None, :], mask=channel[None, :] < DIM, other=0.0)
        weight = tl.load(weights + row * N_HEADS + head).to(tl.float32)
        total += weight * tl.maximum(tl.dot(q, k, input_precision="ieee"), 0.0)
    total += place.to(tl.float32) * tie_break
    total = tl.where(place < tl.load(seen + query, mask=is_query, other=0), total, -float("inf"))
    tl.store(scores + query * end + place, total, mask=is_query & (place < end))


@triton.jit(do_not_specialize=_SIZES)
def attend(
    queries: tl.tensor,  # [tokens, N_HEADS, DIM]
    keys: tl.tensor,  # [tokens, DIM]. The first VALUE_DIM channels are also the values.
    output: tl.tensor,  # [tokens, N_HEADS, VALUE_DIM]
    log_sums: tl.tensor,  # fp32 [tokens, N_HEADS]
    rows: tl.tensor,
    columns: tl.tensor,
    seen: tl.tensor,
    chosen: tl.tensor,  # [samples, length - first, top_k]. Each earlier query reads all that it sees.
    length: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    top_k: tl.tensor,
    scale: tl.tensor,
    N_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    """A program has `HEADS` heads of one query, and takes its keys `KEYS` at a time into an online softmax."""
    line, is_line, visible, count, listed, own_chosen, own_columns = _work(
        rows, columns, seen, chosen, length, width, first, top_k, N_HEADS, HEADS
    )
    q = _part(queries + line * DIM, is_line, 0, VALUE_DIM, VALUES)
    q_rest = _part(queries + line * DIM, is_line, VALUE_DIM, DIM, REST)
    peak, total = tl.full((HEADS,), -1e30, tl.float32), tl.zeros((HEADS,), tl.float32)
    read = tl.zeros((HEADS, VALUES), tl.float32)
    for start in range(0, count, KEYS):
        column, is_key = _keys(own_chosen, own_columns, listed, start, count, visible, KEYS)
        k = _part(keys + column * DIM, is_key, 0, VALUE_DIM, VALUES)
        scores = _scores(q, q_rest, k, _part(keys + column * DIM, is_key, VALUE_DIM, DIM, REST), is_key, scale)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        read = tl.dot(weights.to(k.dtype), k, read * fading[:, None], input_precision="ieee")
        peak, total = higher, total * fading + tl.sum(weights, 1)
    total = tl.maximum(total, 1.0)  # As it is anyway, except for padding.
    tl.store(log_sums + line, peak + tl.log(total), mask=is_line)
    _store(output + line * VALUE_DIM, read / total[:, None], is_line, 0, VALUE_DIM, VALUES)


@triton.jit(do_not_specialize=_SIZES)
def attend_backward(
    queries: tl.tensor,
    keys: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    output_grad: tl.tensor,
    query_grad: tl.tensor,
    key_grad: tl.tensor,  # fp32. Many queries add to each key's.
    rows: tl.tensor,
    columns: tl.tensor,
    seen: tl.tensor,
    chosen: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    top_k: tl.tensor,
    scale: tl.tensor,
    N_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    """It finds the weights again from the scores and `log_sums`."""
    line, is_line, visible, count, listed, own_chosen, own_columns = _work(
        rows, columns, seen, chosen, length, width, first, top_k, N_HEADS, HEADS
    )
    q = _part(queries + line * DIM, is_line, 0, VALUE_DIM, VALUES)
    q_rest = _part(queries + line * DIM, is_line, VALUE_DIM, DIM, REST)
    above = _part(output_grad + line * VALUE_DIM, is_line, 0, VALUE_DIM, VALUES)
    read = _part(output + line * VALUE_DIM, is_line, 0, VALUE_DIM, VALUES)
    mean = tl.sum(above.to(tl.float32) * read.to(tl.float32), 1)  # Of the weights' gradients, under the weights.
    log_sum = tl.load(log_sums + line, mask=is_line, other=0.0)
    grad, grad_rest = tl.zeros((HEADS, VALUES), tl.float32), tl.zeros((HEADS, REST), tl.float32)
    for start in range(0, count, KEYS):
        column, is_key = _keys(own_chosen, own_columns, listed, start, count, visible, KEYS)
        k = _part(keys + column * DIM, is_key, 0, VALUE_DIM, VALUES)
        k_rest = _part(keys + column * DIM, is_key, VALUE_DIM, DIM, REST)
        weights = tl.exp(_scores(q, q_rest, k, k_rest, is_key, scale) - log_sum[:, None])
        slopes = (weights * (tl.dot(above, tl.trans(k), input_precision="ieee") - mean[:, None]) * scale).to(k.dtype)
        grad = tl.dot(slopes, k, grad, input_precision="ieee")
        grad_rest = tl.dot(slopes, k_rest, grad_rest, input_precision="ieee")
        as_values = tl.dot(tl.trans(weights.to(k.dtype)), above, input_precision="ieee")
        both = tl.dot(tl.trans(slopes), q, as_values, input_precision="ieee")
        _add(key_grad + column * DIM, both, is_key, 0, VALUE_DIM, VALUES)
        _add(
            key_grad + column * DIM,
            tl.dot(tl.trans(slopes), q_rest, input_precision="ieee"),
            is_key,
            VALUE_DIM,
            DIM,
            REST,
        )
    _store(query_grad + line * DIM, grad, is_line, 0, VALUE_DIM, VALUES)
    _store(query_grad + line * DIM, grad_rest, is_line, VALUE_DIM, DIM, REST)


@triton.jit
def _work(
    rows: tl.tensor,
    columns: tl.tensor,
    seen: tl.tensor,
    chosen: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    top_k: tl.tensor,
    N_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
) -> Any:
    """This program's. Padding repeats another query's row, so it reads no key and writes nothing."""
    BLOCKS: tl.constexpr = (N_HEADS + HEADS - 1) // HEADS
    query, head = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * HEADS + tl.arange(0, HEADS)
    sample, step, visible = query // length, query % length, tl.load(seen + query).to(tl.int32)
    is_real = tl.minimum(visible, 1)
    listed = tl.where(step >= first, top_k * is_real, 0)  # How many keys `chosen` has for it.
    line, is_line = tl.load(rows + query) * N_HEADS + head, head < N_HEADS * is_real
    own_chosen = chosen + (sample * (length - first) + step - first) * top_k
    return line, is_line, visible, tl.where(listed > 0, listed, visible), listed, own_chosen, columns + sample * width


@triton.jit
def _keys(
    chosen: tl.tensor,
    columns: tl.tensor,
    listed: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    visible: tl.tensor,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of the next keys, and which of them the query may read."""
    slot = start + tl.arange(0, KEYS)
    place = tl.where(slot < listed, tl.load(chosen + slot, mask=slot < listed, other=0), slot)
    is_key = (slot < count) & (place < visible)
    return tl.load(columns + place, mask=is_key, other=0), is_key


@triton.jit
def _scores(
    q: tl.tensor, q_rest: tl.tensor, k: tl.tensor, k_rest: tl.tensor, is_key: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    dots = tl.dot(q, tl.trans(k), tl.dot(q_rest, tl.trans(k_rest), input_precision="ieee"), input_precision="ieee")
    return tl.where(is_key[None, :], dots * scale, -float("inf"))


@triton.jit
def _part(lines: tl.tensor, is_line: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, SIZE: tl.constexpr) -> Any:
    """Those channels of each line, with zeros up to `SIZE`."""
    channel = START + tl.arange(0, SIZE)[None, :]
    return tl.load(lines[:, None] + channel, mask=is_line[:, None] & (channel < STOP), other=0.0)


@triton.jit
def _store(
    lines: tl.tensor, x: tl.tensor, is_line: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, SIZE: tl.constexpr
) -> None:
    channel = START + tl.arange(0, SIZE)[None, :]
    tl.store(lines[:, None] + channel, x.to(lines.dtype.element_ty), mask=is_line[:, None] & (channel < STOP))


@triton.jit
def _add(
    lines: tl.tensor, x: tl.tensor, is_line: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, SIZE: tl.constexpr
) -> None:
    channel = START + tl.arange(0, SIZE)[None, :]
    tl.atomic_add(lines[:, None] + channel, x, mask=is_line[:, None] & (channel < STOP), sem="relaxed")
