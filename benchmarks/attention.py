"""Peak memory of sparse attention, indexer included, forward and backward, against Megatron's reference.

Each case runs in a fresh process on one thread, in fp32. Its peak is the growth of that process's highest resident
size, so it counts inputs, outputs and gradients too. Needs Linux. Exits 1 if a target is missed.
"""

import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibble.policy.layers.sequences import PackLayout
from nibble.policy.layers.sparse_attention import attend, select_keys

from support.resident import resident_bytes

SHORT, LONG = 4096, 40_960
MAX_SHARE, MAX_GROWTH = 0.1, 12
MAX_ERROR = 1e-3  # Rounding may swap two keys that nearly tie for a query's last place.


@dataclass(frozen=True)
class Shape:
    heads: int
    key_dim: int
    value_dim: int
    index_heads: int
    index_dim: int
    top_k: int


GLM = Shape(8, 576, 512, 32, 128, 2048)  # GLM-5.2 with an eighth of its heads, so that the reference fits.
NARROW = Shape(4, 40, 32, 8, 16, 2048)  # Small enough for a CPU to finish the long case.
Core = Callable[[Shape, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def make_ours() -> Core:
    def core(shape: Shape, queries: Tensor, keys: Tensor, index_q: Tensor, index_k: Tensor, weights: Tensor) -> Tensor:
        layout = PackLayout.of(torch.tensor([len(keys)], device=keys.device))
        selection = select_keys(index_q, index_k, weights, layout, shape.top_k)
        return attend(queries, keys, shape.value_dim, shape.key_dim**-0.5, layout, selection)

    return core


def make_megatrons() -> Core:
    """The two functions that its DSAttention calls when it has no fused kernel."""
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.transformer.experimental_attention_variant import dsa

    def core(shape: Shape, queries: Tensor, keys: Tensor, index_q: Tensor, index_k: Tensor, weights: Tensor) -> Tensor:
        places = torch.arange(len(keys))
        causal = dict(varlen_starts=torch.zeros_like(places), varlen_ends=places + 1, key_positions=places)
        chosen = dsa.fused_qk_topk_naive(index_q[:, None], index_k[:, None], weights[:, None], shape.top_k, **causal)[1]
        return dsa._unfused_absorbed_dsa_fn(
            queries[:, None], keys[:, None, None], chosen, shape.key_dim**-0.5, shape.value_dim, **causal
        ).flatten(1)

    return core


def step(core: Core, shape: Shape, tokens: int) -> list[Tensor]:
    """The output, and the gradients of the queries and of the keys."""
    torch.manual_seed(0)
    queries = torch.randn(tokens, shape.heads, shape.key_dim, requires_grad=True)
    keys = torch.randn(tokens, shape.key_dim, requires_grad=True)
    index_q, index_k = torch.rand(tokens, shape.index_heads, shape.index_dim), torch.rand(tokens, shape.index_dim)
    output = core(shape, queries, keys, index_q.sub_(0.5), index_k.sub_(0.5), torch.randn(tokens, shape.index_heads))
    return [output.detach(), *torch.autograd.grad(output, (queries, keys), output.detach())]


def run(make: Callable[[], Core], shape: Shape, tokens: int) -> tuple[int, float, list[Any]]:
    torch.set_num_threads(1)
    core = make()
    step(core, shape, 8)  # Loads the code, which is not the attention's memory.
    before, start = resident_bytes("VmRSS"), time.process_time()
    results = step(core, shape, tokens)
    return resident_bytes("VmHWM") - before, time.process_time() - start, [result.numpy() for result in results]


def measure(name: str, make: Callable[[], Core], shape: Shape, tokens: int) -> tuple[int, list[Any]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peak, seconds, results = process.submit(run, make, shape, tokens).result()
    print(f"  {name}, {tokens:,} tokens: {peak / 2**20:,.0f} MiB, {seconds:.0f} CPU-seconds", flush=True)
    return peak, results


def report(what: str, value: float, limit: float) -> bool:
    print(f"  {what}: {value:.3g}, limit {limit:g} {'met' if value < limit else 'MISSED'}", flush=True)
    return value < limit


def main() -> None:
    print(GLM)
    theirs, expected = measure("Megatron", make_megatrons, GLM, SHORT)
    ours, results = measure("nibble", make_ours, GLM, SHORT)
    met = [report("share of Megatron's peak", ours / theirs, MAX_SHARE)]
    for name, result, reference in zip(("output", "query gradient", "key gradient"), results, expected, strict=True):
        error = float(np.linalg.norm(result - reference) / np.linalg.norm(reference))
        met.append(report(f"relative error of the {name}", error, MAX_ERROR))

    print(NARROW)
    short, long = (measure("nibble", make_ours, NARROW, tokens)[0] for tokens in (SHORT, LONG))
    met.append(report("growth of the peak", long / short, MAX_GROWTH))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
