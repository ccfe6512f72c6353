"""The compiled side of the CPU kernels: what one thread does with its share of a job. No bound is checked.

A job is a `JOB` record followed by `MATRICES` records, three for each projection: its weights, its A and its B.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray, cfunc, njit, types
from numba.extending import intrinsic

from policy.kernels import avx2, avx512
from policy.kernels.avx2 import GROUP, interleaved
from policy.kernels.group_decoding import decode_group
from policy.kernels.tables import E2M1_PAIRS, E4M3, NF4_PAIRS
from policy.kernels.tiles import I64, MAX_ROWS, Bf16Tile, Fp32Tile, Operands, Tile

DECODE, MULTIPLY, RUN_EXPERTS = range(3)
ABSENT, FP32, BF16, NVFP4, NF4 = range(5)
JOB = np.dtype([(name, np.int64) for name in ("task", "has_vectors", "x", "y", "spans", "pairs", "weights", "top_k")])
_INTEGERS = "kind", "experts", "n_out", "n_in", "values", "scales", "global_scales"
MATRICES = np.dtype([*((name, np.int64) for name in _INTEGERS), ("factor", np.float64)])

_JOB_BYTES, _ANY = JOB.itemsize, 2**40  # The length of an array whose end is not known here.
_LINES = 24  # They meet every row while they are still in the cache. Each tile's number of lines divides it.
_RUN = 64  # Groups that are looked up and then scaled while they are still in the first-level cache.


@functools.cache
def entry_point() -> Any:
    """A C function of the first task, the one after the last, and the job's address."""
    imported = "avx2", "avx512", "group_decoding", "tables", "tiles"
    sources = (Path(__file__).with_name(f"{name}.py").read_bytes() for name in imported)
    version = hashlib.sha256(b"".join(sources)).hexdigest()

    @cfunc(types.void(types.int64, types.int64, types.int64), cache=True)
    def run_tasks(begin: int, end: int, address: int) -> None:
        version  # noqa: B018  Numba's cache looks at this file, and at the closure, but not at what is imported.
        job, matrices = carray(_at(address), 1, JOB)[0], carray(_at(address + _JOB_BYTES), _ANY, MATRICES)
        if job.task == DECODE:
            expert, size = _integers(job.spans)[0], matrices[0].n_out * matrices[0].n_in
            first, out = expert * size // GROUP + begin, _floats(job.y)[GROUP * begin : GROUP * end]
            if job.has_vectors:
                _decode_with_vectors(matrices[0], expert, first, out)
            else:
                _decode(matrices[0], expert, first, out)
        elif job.task == MULTIPLY:
            _multiply(job, matrices, begin, end)
        else:
            for span in range(begin, end):
                _run_expert(job, matrices, span)

    return run_tasks


@intrinsic
def _at(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic
def _add_tiles(typing_context: Any, kind: Any, rows: Any, integers: Any, factor: Any) -> Any:
    """`integers` and `factor` are the `Operands`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tiles: dict[int, type[Tile]] = {FP32: Fp32Tile, BF16: Bf16Tile}
        tiles |= {NVFP4: avx2.Nvfp4Tile, NF4: avx2.Nf4Tile} if avx2.is_supported() else {}
        if avx512.is_supported():
            tiles = {FP32: avx512.Fp32Tile, BF16: avx512.Bf16Tile, NVFP4: avx512.Nvfp4Tile, NF4: avx512.Nf4Tile}
        operands = Operands._make([*(builder.extract_value(args[2], i) for i in range(len(integers))), args[3]])
        for kind, tile in tiles.items():
            with builder.if_then(builder.icmp_signed("==", args[0], I64(kind))):
                for rows in range(1, MAX_ROWS + 1):
                    with builder.if_then(builder.icmp_signed("==", args[1], I64(rows))):
                        tile(builder, operands, rows).emit()

    return types.void(types.int64, types.int64, types.UniTuple(types.int64, len(integers)), types.float32), generate


@njit
def _floats(address: int) -> np.ndarray:
    return carray(_at(address), _ANY, np.float32)


@njit
def _integers(address: int) -> np.ndarray:
    return carray(_at(address), _ANY, np.int64)


@njit
def _rows(address: int, start: int, stop: int, width: int) -> np.ndarray:
    return carray(_at(address + 4 * start * width), (stop - start, width), np.float32)


@njit
def _decode(weights: Any, expert: int, first: int, out: np.ndarray) -> None:
    """Fill `out` with the 4-bit weights from group `first` on."""
    is_nf4 = weights.kind == NF4
    codes, scales = carray(_at(weights.values), _ANY, np.uint8), carray(_at(weights.scales), _ANY, np.uint8)
    table, absmax = NF4_PAIRS if is_nf4 else E2M1_PAIRS, _floats(weights.scales)
    global_scale = np.float32(1) if is_nf4 else _floats(weights.global_scales)[expert]
    for done in range(0, len(out) // GROUP, _RUN):
        start = first + done
        source, values = codes[8 * start :], out[GROUP * done : GROUP * (done + _RUN)]
        pairs = carray(_at(np.int64(values.ctypes.data)), len(values) // 2, np.int64)
        for i in range(len(pairs)):
            pairs[i] = table[source[i]]
        for group in range(len(values) // GROUP):
            at = np.uint64(start + group)  # Unsigned, or Numba's wrap-around stops vectorizing.
            scale = absmax[at // np.uint64(4)] if is_nf4 else E4M3[scales[at]] * global_scale
            for i in range(GROUP):
                values[np.uint64(GROUP * group + i)] *= scale


@njit
def _decode_with_vectors(weights: Any, expert: int, first: int, out: np.ndarray) -> None:
    is_nf4, codes, target = weights.kind == NF4, weights.values + 8 * first, np.int64(out.ctypes.data)
    scales, absmax = carray(_at(weights.scales), _ANY, np.uint8), _floats(weights.scales)
    global_scale = np.float32(1) if is_nf4 else _floats(weights.global_scales)[expert]
    for group in range(len(out) // GROUP):
        at = np.uint64(first + group)
        scale = absmax[at // np.uint64(4)] if is_nf4 else E4M3[scales[at]] * global_scale
        decode_group(is_nf4, codes + 8 * group, scale, target + 4 * GROUP * group)


@njit
def _add_product(job: Any, weights: Any, expert: int, x: np.ndarray, y: np.ndarray, top: int, bottom: int) -> None:
    """`y[:, top:bottom] += factor * x @ W[expert][top:bottom].T`. Without vectors, a few lines are decoded first."""
    expert, n_in, is_packed = expert if weights.experts > 1 else 0, weights.n_in, weights.kind >= NVFP4
    decodes, factor = is_packed and not job.has_vectors, weights.factor
    decoded = np.empty(_LINES * n_in if decodes else 0, np.float32)
    if is_packed and not decodes:
        x = interleaved(x)
        factor *= _floats(weights.global_scales)[expert] if weights.kind == NVFP4 else 1
    step = _LINES if decodes or len(x) > MAX_ROWS else bottom - top
    for out in range(top, bottom, step):
        kind, values, first, lines = weights.kind, weights.values, expert * weights.n_out + out, min(step, bottom - out)
        if decodes:
            _decode(weights, expert, first * n_in // GROUP, decoded[: lines * n_in])
            kind, values, first = FP32, np.int64(decoded.ctypes.data), 0
        for row in range(0, len(x), MAX_ROWS):
            inputs = np.int64(x.ctypes.data) + row * x.strides[0], x.strides[0]
            outputs = np.int64(y.ctypes.data) + row * y.strides[0] + 4 * out, y.strides[0]
            operands = (values, weights.scales, first, lines, n_in, *inputs, *outputs)
            _add_tiles(kind, min(MAX_ROWS, len(x) - row), operands, factor)
    _keep(x, decoded)


@njit
def _keep(*arrays: np.ndarray) -> None:
    """Numba frees an array after its last use, and taking its address does not count as one."""


@njit
def _project(job: Any, matrices: np.ndarray, expert: int, x: np.ndarray, y: np.ndarray, top: int, bottom: int) -> None:
    """Set `y[:, top:bottom]` by the first projection of `matrices`."""
    for row in range(len(y)):
        y[row, top:bottom] = 0
    _add_product(job, matrices[0], expert, x, y, top, bottom)
    if matrices[1].kind != ABSENT:
        shrunk = np.zeros((len(x), matrices[1].n_out), np.float32)
        _add_product(job, matrices[1], expert, x, shrunk, np.int64(0), shrunk.shape[1])
        _add_product(job, matrices[2], expert, shrunk, y, top, bottom)


@njit
def _multiply(job: Any, matrices: np.ndarray, begin: int, end: int) -> None:
    """A task is one line of one span."""
    n_out, n_in, spans = matrices[0].n_out, matrices[0].n_in, _integers(job.spans)
    for span in range(begin // n_out, -(-end // n_out)):
        expert, start, stop = spans[3 * span], spans[3 * span + 1], spans[3 * span + 2]
        x, y = _rows(job.x, start, stop, n_in), _rows(job.y, start, stop, n_out)
        _project(job, matrices, expert, x, y, max(begin - span * n_out, 0), min(end - span * n_out, n_out))


@njit
def _run_expert(job: Any, matrices: np.ndarray, span: int) -> None:
    """The whole SwiGLU. The span is one of `pairs`, each of which is a token's choice, and has a row of `y`."""
    n_inner, n_hidden, spans, top = matrices[0].n_out, matrices[0].n_in, _integers(job.spans), np.int64(0)
    expert, pairs = spans[3 * span], _integers(job.pairs)[spans[3 * span + 1] : spans[3 * span + 2]]
    rows = np.empty((len(pairs), n_hidden), np.float32)
    gate, up = np.empty((len(pairs), n_inner), np.float32), np.empty((len(pairs), n_inner), np.float32)
    for row in range(len(pairs)):
        _copy(_floats(job.x + 4 * n_hidden * (pairs[row] // job.top_k)), rows[row], n_hidden)
    _project(job, matrices, expert, rows, gate, top, n_inner)
    _project(job, matrices[3:], expert, rows, up, top, n_inner)
    for row in range(len(pairs)):
        weight = _floats(job.weights)[pairs[row]]
        for i in range(n_inner):
            up[row, i] *= weight * np.divide(gate[row, i], np.float32(1) + np.exp(-gate[row, i]))
    _project(job, matrices[6:], expert, up, rows, top, n_hidden)
    for row in range(len(pairs)):
        _copy(rows[row], _floats(job.y + 4 * n_hidden * pairs[row]), n_hidden)


@njit
def _copy(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for i in range(count):
        target[i] = source[i]
