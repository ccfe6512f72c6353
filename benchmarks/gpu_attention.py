"""Sparse attention on a GPU, indexer included, forward and backward: the fused kernels against the portable path.

Both have one rank's work for a pack of 32,768 tokens of GLM-5.2 at TP4: all 64 heads of every fourth query.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibble.policy.layers import fused_attention, sparse_attention
from nibble.policy.layers.sequences import PackLayout

from attention import GLM
from support.contest import OURS, Scores, require_close, take_turns

TOKENS, TP, HEADS, ROUNDS, TARGET = 32_768, 4, 64, 3, 3


def compare(scores: Scores, device: torch.device) -> None:
    normal, own = partial(torch.randn, dtype=torch.bfloat16, device=device), TOKENS // TP
    batch = PackLayout.of(torch.tensor([TOKENS], device=device)).sequences[0].striped(0, TP)
    learnt = normal(own, HEADS, GLM.key_dim).requires_grad_(), normal(TOKENS, GLM.key_dim).requires_grad_()
    index = normal(own, GLM.index_heads, GLM.index_dim), normal(1, TOKENS, GLM.index_dim), normal(own, GLM.index_heads)

    def step(core: Any) -> list[Tensor]:
        chosen = core.select_in(batch, *index, GLM.top_k)
        output = core.attend_in([batch], *learnt, GLM.value_dim, GLM.key_dim**-0.5, [chosen])
        results = [output.detach(), *torch.autograd.grad(output, learnt, output.detach())]
        torch.cuda.synchronize()
        return results

    def check(results: dict[str, list[Tensor]]) -> None:
        for name, ours, theirs in zip(("outputs", "query gradients", "key gradients"), *results.values(), strict=True):
            require_close(f"the {name}", float((ours.float() - theirs).norm() / theirs.float().norm()), 2e-2)

    contenders = {OURS: partial(step, fused_attention), "the portable path": partial(step, sparse_attention)}
    scores.faster(f"{TOKENS:,} tokens", take_turns(contenders, ROUNDS, check), "the portable", TARGET)
    for name, contender in contenders.items():
        torch.cuda.reset_peak_memory_stats()
        contender()
        print(f"  {name} peaks at {torch.cuda.max_memory_allocated() / 1e9:.1f} GB, with the inputs")


def main() -> None:
    if not torch.cuda.is_available():
        print("skipped: attention at 32,768 tokens needs a CUDA GPU, and torch finds none")
        return
    torch.manual_seed(0)
    print(f"\nSparse attention. {torch.cuda.get_device_name()}, torch {torch.__version__}")
    compare(scores := Scores(), torch.device("cuda"))
    scores.finish()


if __name__ == "__main__":
    main()
