"""One layer of routed experts: nibble's NVFP4 and NF4 against dense fp32 and bitsandbytes' NF4."""

from collections.abc import Callable
from functools import partial
from typing import Any

import bitsandbytes.functional as bnb
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GlmMoeDsaConfig
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaExperts

from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.layers.lora import Lora
from nibble.policy.quant.stacks import DenseStack, Stack

from support.contest import OURS, THREADS, Scores, announce, require_close, take_turns
from support.packing import pack_nf4, pack_nvfp4

EXPERTS, HIDDEN, INNER, TOP_K, RANK = 32, 1024, 512, 4, 16
SHAPES = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def make_ours(pack: Callable[[Tensor], Stack]) -> tuple[RoutedExperts, Tensor, Tensor]:
    """A random layer, and the same weights decoded: gate above up, and down."""
    stacks = {name: pack(0.02 * torch.randn(EXPERTS, *shape)) for name, shape in SHAPES.items()}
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


def make_plain(weights: list[Tensor], loras: list[Lora]) -> Layer:
    """The same products in plain torch, an expert at a time."""

    def layer(hidden: Tensor, choices: Tensor, routing: Tensor) -> Tensor:
        factors = [(lora.a.float().unbind(), lora.b.float().unbind()) for lora in loras]

        def project(index: int, expert: int, rows: Tensor) -> Tensor:
            a, b = (stack[expert] for stack in factors[index])
            return torch.addmm(F.linear(rows, weights[index][expert]), F.linear(rows, a), b.T)

        order, counts = choices.flatten().argsort(), choices.flatten().bincount(minlength=EXPERTS).tolist()
        parts = [
            project(2, expert, F.silu(project(0, expert, rows)) * project(1, expert, rows))
            for expert, rows in enumerate(hidden.index_select(0, order // TOP_K).split(counts))
        ]
        return torch.zeros_like(hidden).index_add_(0, order // TOP_K, torch.cat(parts) * routing.flatten()[order, None])

    return layer


def measure(
    form: str, layers: dict[str, Layer], tokens: int, rounds: int, factors: list[Tensor]
) -> dict[str, list[float]]:
    """With `factors`, the backward pass too."""
    inputs: list[Tensor] = []

    def draw() -> None:
        weights, choices = torch.rand(tokens, EXPERTS).topk(TOP_K)
        inputs[:] = torch.randn(tokens, HIDDEN, requires_grad=True), choices, weights

    @torch.set_grad_enabled(bool(factors))
    def run(layer: Layer) -> tuple[Tensor, ...]:
        result = layer(*inputs)
        return result.detach(), *(torch.autograd.grad(result.square().sum(), [inputs[0], *factors]) if factors else ())

    def check(results: dict[str, tuple[Tensor, ...]]) -> None:
        for name, result in results.items():
            rounds_again = (name, form) == ("bitsandbytes", "NVFP4")
            for theirs, ours in zip(result, results[OURS], strict=True):
                tolerance = 0.2 if rounds_again else 1e-5 if ours.dtype == torch.float32 else 2**-8  # LoRA is bf16.
                require_close(f"{name} and {OURS}", float((theirs - ours).norm() / ours.norm()), tolerance)

    return take_turns({name: partial(run, layer) for name, layer in layers.items()}, rounds, check, draw)


def compare(scores: Scores, form: str, pack: Callable[[Tensor], Stack]) -> None:
    ours, gate_up, down = make_ours(pack)
    dense = {f"transformers fp32 ({kind})": make_dense(gate_up, down, kind) for kind in ("eager", "grouped_mm")}
    seconds = measure(form, {OURS: ours, **dense, "bitsandbytes": make_bitsandbytes(gate_up, down)}, 16, 40, [])
    scores.faster(f"{form}, 16 tokens", seconds, "transformers", 3)
    scores.faster(f"{form}, 16 tokens", seconds, "bitsandbytes", 8)

    weights, loras = [part.contiguous() for part in (*gate_up.chunk(2, dim=1), down)], []
    unpacked = RoutedExperts(dict(zip(SHAPES, map(DenseStack, weights), strict=True)))
    for projection, (n_out, n_in) in SHAPES.items():
        a, b = (nn.Parameter(0.02 * torch.randn(EXPERTS, *shape).bfloat16()) for shape in ((RANK, n_in), (n_out, RANK)))
        loras.append(Lora(a, b, 1.0))
        ours.attach(projection, loras[-1])
        unpacked.attach(projection, loras[-1])
    peers: dict[str, Layer] = {"dense fp32 (our layer)": unpacked, "dense fp32 (torch)": make_plain(weights, loras)}
    seconds = measure(form, {OURS: ours, **peers}, 2048, 7, list(ours.parameters()))
    scores.costs(f"{form} with LoRA, 2,048 tokens, forward and backward", seconds, "dense", 1.15)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    kernel = "vector" if cpu.HAS_VECTOR_PATH else "fallback"
    announce(f"{EXPERTS} experts of {HIDDEN} x {INNER}, top-{TOP_K}, on the {kernel} kernel")
    scores = Scores()
    compare(scores, "NVFP4", pack_nvfp4)
    compare(scores, "NF4", pack_nf4)
    scores.finish()


if __name__ == "__main__":
    main()
