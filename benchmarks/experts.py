"""One layer of routed experts: nibble's NVFP4 and NF4 against dense fp32 and bitsandbytes' NF4, on one thread.

The contenders run in turn on the same inputs, so each round gives one ratio. Exits 1 if a target is missed.
"""

import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bitsandbytes.functional as bnb
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GlmMoeDsaConfig
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaExperts

from policy.experts import RoutedExperts
from policy.kernels import cpu
from policy.stacks import Stack

from packing import pack_nf4, pack_nvfp4

EXPERTS, HIDDEN, INNER, TOP_K = 32, 1024, 512, 4
TARGETS = {"transformers": 2, "bitsandbytes": 5}
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def make_ours(pack: Callable[[Tensor], Stack]) -> tuple[RoutedExperts, Tensor, Tensor]:
    """A random layer, and the same weights decoded: gate above up, and down."""
    shapes = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
    stacks = {name: pack(0.02 * torch.randn(EXPERTS, *shape)) for name, shape in shapes.items()}
    gate, up, down = (torch.stack([stack.matrix(expert) for expert in range(EXPERTS)]) for stack in stacks.values())
    return RoutedExperts(stacks), torch.cat([gate, up], dim=1), down


def make_dense(gate_up: Tensor, down: Tensor, implementation: str) -> Layer:
    config: Any = GlmMoeDsaConfig()
    config.n_routed_experts, config.hidden_size, config.moe_intermediate_size = EXPERTS, HIDDEN, INNER
    config._experts_implementation = implementation
    layer = GlmMoeDsaExperts(config).requires_grad_(False)
    layer.gate_up_proj.data, layer.down_proj.data = gate_up, down
    return layer


def make_bitsandbytes(gate_up: Tensor, down: Tensor) -> Layer:
    """It has no layer for fused experts, so each routed expert is dequantized in turn."""
    packed = [
        [bnb.quantize_4bit(w, blocksize=64, quant_type="nf4") for w in pair] for pair in zip(gate_up, down, strict=True)
    ]

    def layer(hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden)
        for expert in choices.unique().tolist():
            tokens, slots = torch.where(choices == expert)
            gate, up = F.linear(hidden[tokens], bnb.dequantize_4bit(*packed[expert][0])).chunk(2, dim=-1)
            rows = F.linear(F.silu(gate) * up, bnb.dequantize_4bit(*packed[expert][1]))
            result.index_add_(0, tokens, rows * weights[tokens, slots, None])
        return result

    return layer


def measure(layers: dict[str, Layer], tokens: int, rounds: int, backward: bool) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in layers}
    for _ in range(rounds + 1):
        hidden = torch.randn(tokens, HIDDEN, requires_grad=backward)
        weights, choices = torch.rand(tokens, EXPERTS).topk(TOP_K)
        results = {}
        for name, layer in layers.items():
            start = time.perf_counter()
            result = layer(hidden, choices, weights)
            results[name] = torch.autograd.grad(result.square().sum(), hidden)[0] if backward else result
            seconds[name].append(time.perf_counter() - start)
        for name, result in results.items():
            error = float((result - results["nibble"]).norm() / results["nibble"].norm())
            if not error < (0.2 if name == "bitsandbytes" else 1e-5):  # It rounds NVFP4 weights once more.
                sys.exit(f"{name} and nibble disagree by {error:.1e}")
    return {name: times[1:] for name, times in seconds.items()}  # The first round compiles and warms up.


def report(case: str, seconds: dict[str, list[float]], peer: str, target: float | None = None) -> bool:
    """Compare with the fastest variant of `peer`."""
    name = min((name for name in seconds if name.startswith(peer)), key=lambda name: statistics.median(seconds[name]))
    ratios = [theirs / ours for theirs, ours in zip(seconds[name], seconds["nibble"], strict=True)]
    low, ratio, high = statistics.quantiles(ratios, method="inclusive")
    theirs, ours = (1000 * statistics.median(seconds[key]) for key in (name, "nibble"))
    is_met = target is None or ratio >= target
    verdict = "" if target is None else f", target {target:g}x {'met' if is_met else 'MISSED'}"
    print(f"{case}: {ratio:.2f}x ({low:.2f} to {high:.2f}) {name}, {ours:.1f} ms against {theirs:.1f} ms{verdict}")
    return is_met


def compare(name: str, pack: Callable[[Tensor], Stack]) -> bool:
    ours, gate_up, down = make_ours(pack)
    dense = {f"transformers fp32 ({kind})": make_dense(gate_up, down, kind) for kind in ("eager", "grouped_mm")}
    layers: dict[str, Layer] = {"nibble": ours, **dense}
    few = measure(layers | {"bitsandbytes": make_bitsandbytes(gate_up, down)}, 16, rounds=40, backward=False)
    met = [report(f"{name}, 16 tokens, forward", few, peer, target) for peer, target in TARGETS.items()]
    many = measure(layers, 2048, rounds=7, backward=True)
    report(f"{name}, 2,048 tokens, forward and backward", many, "transformers")
    return all(met)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(f"{named[1] if named else platform.machine()}, {'AVX2' if cpu.HAS_VECTOR_PATH else 'portable'} kernel")
    print("nibble's speed as a multiple of the peer's: the median, and the quartiles")

    met = [compare("NVFP4", pack_nvfp4), compare("NF4", pack_nf4)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
