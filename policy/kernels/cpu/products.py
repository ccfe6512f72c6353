"""Multiplying by stored weights on any processor, on torch's threads. No result depends on how many there are.

Tensors are contiguous, and rows are fp32. The callers check the shapes.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from nibble.policy.kernels.cpu import avx2, jobs, tasks
from nibble.policy.kernels.cpu.avx2 import GROUP

HAS_VECTOR_PATH = avx2.is_supported()
FLOAT_KINDS = {torch.float32: jobs.FP32, torch.bfloat16: jobs.BF16}
_THREAD_WORK = 2**18  # Products, below which waking another thread costs more than it saves.
_JOB, _MATRICES = struct.Struct("10q"), struct.Struct("8qd")

type Span = tuple[int, int, int]  # An expert, its first row, and the row after its last.


class Matrices(NamedTuple):
    """Experts as the kernels read them. It holds addresses, so it must not outlive the call, or the `steady` block."""

    kind: int = jobs.ABSENT
    experts: int = 0
    n_out: int = 0
    n_in: int = 0
    values: int = 0
    scales: int = 0
    global_scales: int = 0
    scale_shift: int = 0  # A scale serves `GROUP << scale_shift` weights.
    factor: float = 1.0

    @staticmethod
    def of(weights: Tensor, factor: float = 1.0) -> "Matrices":
        """`[out, in]` or `[experts, out, in]`. Weights that the kernels cannot read give an absent kind."""
        if not (weights.is_cpu and weights.is_contiguous() and (kind := FLOAT_KINDS.get(weights.dtype))):
            return Matrices()
        experts, n_out, n_in = (1, *weights.shape)[-3:]
        return Matrices(kind, experts, n_out, n_in, weights.data_ptr(), 0, 0, 0, factor)

    @property
    def is_fusable(self) -> bool:
        return self.n_in % GROUP == 0 if self.kind >= jobs.NVFP4 else self.kind != jobs.ABSENT


NO_LORA = Matrices(), Matrices()


_remembered: ContextVar[dict[object, Any] | None] = ContextVar("remembered", default=None)


@contextmanager
def steady() -> Iterator[None]:
    """Within it, this thread moves no weight and changes no LoRA's scale."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def once_if_steady[Found](find: Callable[[], Found]) -> Found:
    """`find` is a module's method that looks up its `Matrices`, which can take as long as multiplying by them."""
    if (known := _remembered.get()) is None:
        return find()
    if find not in known:
        known[find] = find()
    return known[find]


def dequantize(packed: Matrices, expert: int, top: int, out: Tensor) -> None:
    """Decode an expert's lines from `top` on into `out`, `[lines, in]`. They start and end with a group."""
    _run(jobs.DECODE, out.numel() // GROUP, 4 * GROUP, [packed], np.array([expert, top]), out, out)


def fused_multiply(projection: Sequence[Matrices], spans: list[Span], x: Tensor, y: Tensor) -> None:
    """For each span, set `y[start:stop] = x[start:stop] @ (W + B A).T`. `projection` is W, A and B."""
    lines, rows = len(spans) * projection[0].n_out, sum(stop - start for _, start, stop in spans)
    _run(jobs.MULTIPLY, lines, projection[0].n_in * (1 + rows // len(spans)), projection, np.array(spans), x, y)


def run_experts(projections: Sequence[Matrices], x: Tensor, choices: Tensor, weights: Tensor, y: Tensor) -> None:
    """Set `y`, `[tokens, top_k, hidden]`, to each chosen expert's weighted SwiGLU. Each projection is W, A and B."""
    gate = projections[0]
    pairs, spans = _sorted_by_expert(choices.numpy().reshape(-1), gate.experts)
    work = 3 * gate.n_out * gate.n_in * (1 + len(pairs) // len(spans))
    taken = ctypes.c_int64(0)
    routing = pairs.ctypes.data, weights.data_ptr(), choices.shape[1], len(spans), ctypes.addressof(taken)
    _run(jobs.RUN_EXPERTS, len(spans), work, projections, spans, x, y, routing)


@njit(cache=True)
def _sorted_by_expert(choices: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of `choices` in the order of their experts, and a span of those for each expert that has any."""
    counts = np.zeros(experts, np.int64)
    for choice in choices:
        if not 0 <= choice < experts:
            raise IndexError("a token was routed to an expert that the layer does not have")
        counts[choice] += 1
    spans, places, busy, start = np.empty((experts, 3), np.int64), np.empty(experts, np.int64), 0, 0
    for expert in range(experts):
        spans[busy, 0], spans[busy, 1], spans[busy, 2], places[expert] = expert, start, start + counts[expert], start
        busy, start = busy + (counts[expert] > 0), start + counts[expert]
    pairs = np.empty(len(choices), np.int64)
    for pair in range(len(choices)):
        pairs[places[choices[pair]]] = pair
        places[choices[pair]] += 1
    return pairs, spans[:busy]


def _run(
    task: int,
    count: int,
    work_each: int,
    matrices: Sequence[Matrices],
    spans: np.ndarray,
    x: Tensor,
    y: Tensor,
    routing: tuple[int, ...] = (0, 0, 1, 0, 0),
) -> None:
    header = _JOB.pack(task, HAS_VECTOR_PATH, x.data_ptr(), y.data_ptr(), spans.ctypes.data, *routing)
    job = header + b"".join([_MATRICES.pack(*one) for one in matrices])
    on_threads(tasks.entry_point(), job, count, work_each)


def on_threads(function: Any, job: bytes, count: int, work_each: int) -> None:
    """`function` is a `cfunc` of the first task, the one after the last, and the job's address."""
    if _parallel_for()(0, count, 1 + _THREAD_WORK // work_each, function.address, job):
        raise RuntimeError("torch could not run the CPU kernel on its threads: set model.matmul=portable")


@functools.cache
def _parallel_for() -> Any:
    """From torch's stable C interface. Numba's own threads would fight with torch's, which spin as they wait."""
    function = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")).torch_parallel_for
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]
    return function
