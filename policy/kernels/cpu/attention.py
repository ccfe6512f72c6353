"""Attention of one query a sequence, which reads the keys where they lie. Gathering them would cost more than this."""

import functools
import hashlib
import struct
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import carray, cfunc, njit, types
from torch import Tensor

from nibble.policy.kernels.cpu import jobs
from nibble.policy.kernels.cpu.jobs import exp, floats, integers, pointer
from nibble.policy.kernels.cpu.products import on_threads

_ADDRESSES = "queries", "keys", "values", "output", "sinks", "rows", "slots", "seen"
_SIZES = "heads", "key_heads", "key_dim", "value_dim", "value_stride", "width", "window"
_JOB = np.dtype([*((name, np.int64) for name in (*_ADDRESSES, *_SIZES)), ("scale", np.float64)])
_PACKED = struct.Struct(f"{len(_ADDRESSES) + len(_SIZES)}qd")
_IN_ANY_ORDER = {"reassoc", "contract"}


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: tuple[Tensor, Tensor, Tensor],
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """From `[tokens, heads, dim]` and `[slots, key heads, dim]` to `[sequences, heads, dim]`.

    `tables` are those of a `Sequences`, and are not checked. `values` may be the first channels of `keys`.
    """
    (_, heads, key_dim), (_, key_heads, value_dim), (count, width) = queries.shape, values.shape, tables[1].shape
    if not (keys.is_contiguous() and queries.dtype == keys.dtype == values.dtype == torch.float32):
        raise ValueError("cannot attend to these keys: expected them contiguous, and all in fp32")
    output, sinks = queries.new_empty(count, heads, value_dim), None if sinks is None else sinks.float().contiguous()
    given = queries.contiguous(), keys, values, output, sinks, *(table.contiguous() for table in tables)
    sizes = heads, key_heads, key_dim, value_dim, values.stride(0), width, window or width
    job = _PACKED.pack(*(0 if tensor is None else tensor.data_ptr() for tensor in given), *sizes, scale)
    on_threads(_entry_point(), job, count * key_heads, 16 * width * heads // key_heads * key_dim)
    return output


@functools.cache
def _entry_point() -> Any:
    version = hashlib.sha256(Path(jobs.__file__).read_bytes()).hexdigest()

    @cfunc(types.void(types.int64, types.int64, types.int64), cache=True)
    def run_tasks(begin: int, end: int, address: int) -> None:
        version  # noqa: B018  As in `tasks`.
        job = carray(pointer(address), 1, _JOB)[0]
        weights = np.empty((job.heads // job.key_heads, job.width), np.float32)
        for task in range(begin, end):
            _attend(job, task // job.key_heads, task % job.key_heads, weights)

    return run_tasks


@njit(fastmath=_IN_ANY_ORDER, error_model="numpy")
def _attend(job: Any, sequence: int, key_head: int, weights: np.ndarray) -> None:
    """For the heads that read that key head."""
    group, seen, key_dim, value_dim = len(weights), integers(job.seen)[sequence], job.key_dim, job.value_dim
    slots = integers(job.slots + 8 * sequence * job.width)[max(seen - job.window, 0) : seen]
    queries = job.queries + 4 * key_dim * (integers(job.rows)[sequence] * job.heads + key_head * group)
    output = job.output + 4 * value_dim * (sequence * job.heads + key_head * group)
    for at in range(len(slots)):
        key = floats(job.keys + 4 * key_dim * (slots[at] * job.key_heads + key_head))
        for head in range(group):
            query, score = floats(queries + 4 * key_dim * head), np.float32(0)
            for i in range(key_dim):
                score += query[i] * key[i]
            weights[head, at] = score * np.float32(job.scale)
    for head in range(group):
        sink = floats(job.sinks)[key_head * group + head] if job.sinks else np.float32(-np.inf)
        _softmax(weights[head, : len(slots)], sink)
    floats(output)[: group * value_dim] = 0
    for at in range(len(slots)):
        value = floats(job.values + 4 * (slots[at] * job.value_stride + key_head * value_dim))
        for head in range(group):
            total, weight = floats(output + 4 * value_dim * head), weights[head, at]
            for i in range(value_dim):
                total[i] += weight * value[i]


@njit(fastmath=_IN_ANY_ORDER, error_model="numpy")
def _softmax(scores: np.ndarray, sink: np.float32) -> None:
    most, total = sink, np.float32(0)
    for i in range(len(scores)):
        most = max(most, scores[i])
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - most)
    for i in range(len(scores)):
        total += scores[i]
    share = np.float32(1) / (total + exp(sink - most))
    for i in range(len(scores)):
        scores[i] *= share
