"""The compiled side of the CPU kernels: what one thread does with its share of a job. No bound is checked."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray, cfunc, njit, types
from numba.extending import intrinsic

from nibble.policy.kernels.cpu import avx2, avx512
from nibble.policy.kernels.cpu.avx2 import GROUP, interleaved
from nibble.policy.kernels.cpu.decoding import decode, decode_with_vectors, global_scale_of
from nibble.policy.kernels.cpu.jobs import (
    ABSENT,
    ANY,
    BF16,
    DECODE,
    FP32,
    JOB,
    MATRICES,
    MULTIPLY,
    NVFP4,
    exp,
    floats,
    integers,
    pointer,
    take_next,
)
from nibble.policy.kernels.cpu.tiles import I64, MAX_ROWS, Bf16Tile, Fp32Tile, Operands, Tile

_JOB_BYTES = JOB.itemsize
_LINES = 24  # They meet every row while they are still in the cache. Each tile's number of lines divides it.


@functools.cache
def entry_point() -> Any:
    """A C function of the first task, the one after the last, and the job's address."""
    imported = "avx2", "avx512", "decoding", "jobs", "../tables", "tiles"
    sources = (Path(__file__, f"../{name}.py").resolve().read_bytes() for name in imported)
    version = hashlib.sha256(b"".join(sources)).hexdigest()

    @cfunc(types.void(types.int64, types.int64, types.int64), cache=True)
    def run_tasks(begin: int, end: int, address: int) -> None:
        version  # noqa: B018  Numba's cache looks at this file, and at the closure, but not at what is imported.
        job, matrices = carray(pointer(address), 1, JOB)[0], carray(pointer(address + _JOB_BYTES), ANY, MATRICES)
        if job.task == DECODE:
            expert, line = integers(job.spans)[0], integers(job.spans)[1]
            first = (expert * matrices[0].n_out + line) * matrices[0].n_in // GROUP + begin
            out = floats(job.y)[GROUP * begin : GROUP * end]
            if job.has_vectors:
                decode_with_vectors(matrices[0], expert, first, out)
            else:
                decode(matrices[0], expert, first, out)
        elif job.task == MULTIPLY:
            _multiply(job, matrices, begin, end)
        else:
            span = take_next(job.taken)
            while span < job.span_count:
                _run_expert(job, matrices, span)
                span = take_next(job.taken)

    return run_tasks


@intrinsic
def _add_tiles(typing_context: Any, kind: Any, rows: Any, sizes: Any, factor: Any) -> Any:
    """`sizes` and `factor` are the `Operands`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tiles: dict[int, type[Tile]] = {FP32: Fp32Tile, BF16: Bf16Tile}
        tiles |= avx512.TILES if avx512.is_supported() else avx2.TILES if avx2.is_supported() else {}
        operands = Operands._make([*(builder.extract_value(args[2], i) for i in range(len(sizes))), args[3]])
        for kind, tile in tiles.items():
            with builder.if_then(builder.icmp_signed("==", args[0], I64(kind))):
                for rows in range(1, MAX_ROWS + 1):
                    with builder.if_then(builder.icmp_signed("==", args[1], I64(rows))):
                        tile(builder, operands, rows).emit()

    return types.void(types.int64, types.int64, types.UniTuple(types.int64, len(sizes)), types.float32), generate


@njit
def _rows(address: int, start: int, stop: int, width: int) -> np.ndarray:
    return carray(pointer(address + 4 * start * width), (stop - start, width), np.float32)


@njit
def _add_product(job: Any, weights: Any, expert: int, x: np.ndarray, y: np.ndarray, top: int, bottom: int) -> None:
    """`y[:, top:bottom] += factor * x @ W[expert][top:bottom].T`. Without vectors, a few lines are decoded first."""
    expert, n_in, is_packed = expert if weights.experts > 1 else 0, weights.n_in, weights.kind >= NVFP4
    decodes, factor = is_packed and not job.has_vectors, weights.factor
    decoded = np.empty(_LINES * n_in if decodes else 0, np.float32)
    if is_packed and not decodes:
        x = interleaved(x)
        factor *= global_scale_of(weights, expert)
    step = _LINES if decodes or len(x) > MAX_ROWS else bottom - top
    for out in range(top, bottom, step):
        kind, values, first, lines = weights.kind, weights.values, expert * weights.n_out + out, min(step, bottom - out)
        if decodes:
            decode(weights, expert, first * n_in // GROUP, decoded[: lines * n_in])
            kind, values, first = FP32, np.int64(decoded.ctypes.data), 0
        for row in range(0, len(x), MAX_ROWS):
            inputs = np.int64(x.ctypes.data) + row * x.strides[0], x.strides[0]
            outputs = np.int64(y.ctypes.data) + row * y.strides[0] + 4 * out, y.strides[0]
            operands = (values, weights.scales, weights.scale_shift, first, lines, n_in, *inputs, *outputs)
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
    n_out, n_in, spans = matrices[0].n_out, matrices[0].n_in, integers(job.spans)
    for span in range(begin // n_out, -(-end // n_out)):
        expert, start, stop = spans[3 * span], spans[3 * span + 1], spans[3 * span + 2]
        x, y = _rows(job.x, start, stop, n_in), _rows(job.y, start, stop, n_out)
        _project(job, matrices, expert, x, y, max(begin - span * n_out, 0), min(end - span * n_out, n_out))


@njit
def _run_expert(job: Any, matrices: np.ndarray, span: int) -> None:
    """The whole SwiGLU. The span is one of `pairs`, each of which is a token's choice, and has a row of `y`."""
    n_inner, n_hidden, spans, top = matrices[0].n_out, matrices[0].n_in, integers(job.spans), np.int64(0)
    expert, pairs = spans[3 * span], integers(job.pairs)[spans[3 * span + 1] : spans[3 * span + 2]]
    rows = np.empty((len(pairs), n_hidden), np.float32)
    gate, up = np.empty((len(pairs), n_inner), np.float32), np.empty((len(pairs), n_inner), np.float32)
    for row in range(len(pairs)):
        _copy(floats(job.x + 4 * n_hidden * (pairs[row] // job.top_k)), rows[row], n_hidden)
    _project(job, matrices, expert, rows, gate, top, n_inner)
    _project(job, matrices[3:], expert, rows, up, top, n_inner)
    for row in range(len(pairs)):
        _gate(gate[row], up[row], floats(job.weights)[pairs[row]])
    _project(job, matrices[6:], expert, up, rows, top, n_hidden)
    for row in range(len(pairs)):
        _copy(rows[row], floats(job.y + 4 * n_hidden * pairs[row]), n_hidden)


@njit(error_model="numpy")
def _gate(gate: np.ndarray, up: np.ndarray, weight: np.float32) -> None:
    for i in range(len(up)):
        up[i] *= weight * (gate[i] / (np.float32(1) + exp(-gate[i])))


@njit
def _copy(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for i in range(count):
        target[i] = source[i]
