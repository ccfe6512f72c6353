"""MiniMax-M2's norm over all heads of queries, and of keys, which SGLang has only as compiled kernels."""

from typing import Any

from sglang.srt.models import minimax_m2
from torch import Tensor

from nibble_sglang_cpu.patching import replace


def install() -> None:
    replace(minimax_m2.MiniMaxM2QKRMSNorm, "_forward_naive", _normalize)


def _normalize(norms: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    def normalized(x: Tensor, weight: Tensor) -> Tensor:
        mean = x.float().square().mean(-1, keepdim=True)
        if norms._world_size > 1:
            mean = minimax_m2.attn_tp_all_reduce(mean) / norms._world_size
        return (x * (mean + norms._eps).rsqrt() * weight).to(x.dtype)

    return normalized(q, norms._q_norm.weight), normalized(k, norms._k_norm.weight)
