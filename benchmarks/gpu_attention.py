"""Sparse attention on a GPU at 32,768 tokens, indexer included, forward and backward, with GLM-5.2's heads at TP8.

Megatron's reference would need about 260 GB there. So the peer is torch's fused dense attention, which does more
arithmetic, and gives another result past `top_k` tokens. The two are compared on the tokens before.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import GLM, Core, Shape, make_ours
from contest import OURS, Scores, require_close, take_turns

TOKENS, ROUNDS = 32_768, 3


def dense(shape: Shape, queries: Tensor, keys: Tensor, *indexer: Tensor) -> Tensor:
    heads, shared = queries.transpose(0, 1)[None], keys.expand(1, shape.heads, -1, -1)
    read = F.scaled_dot_product_attention(heads, shared, shared[..., : shape.value_dim], is_causal=True)
    return read[0].transpose(0, 1).flatten(1)


def compare(scores: Scores, shape: Shape, tokens: int, device: torch.device) -> None:
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    queries, keys = normal(tokens, shape.heads, shape.key_dim), normal(tokens, shape.key_dim)
    learnt = queries.requires_grad_(), keys.requires_grad_()
    indexer = (
        normal(tokens, shape.index_heads, shape.index_dim),
        normal(tokens, shape.index_dim),
        normal(tokens, shape.index_heads),
    )

    def step(core: Core) -> Tensor:
        output = core(shape, *learnt, *indexer)
        torch.autograd.grad(output, learnt, output.detach())
        return output.detach()[: shape.top_k].cpu().float()  # Waits for the GPU.

    def check(results: dict[str, Tensor]) -> None:
        ours, theirs = results.values()
        require_close("the outputs", float((ours - theirs).norm() / theirs.norm()), 2e-2)

    contenders = {OURS: partial(step, make_ours()), "dense attention": partial(step, dense)}
    scores.costs(f"{tokens:,} tokens", take_turns(contenders, ROUNDS, check), "dense")
    for name, contender in contenders.items() if device.type == "cuda" else ():
        torch.cuda.reset_peak_memory_stats()
        contender()
        print(f"  {name} peaks at {torch.cuda.max_memory_allocated() / 1e9:.1f} GB, with the inputs")


def main() -> None:
    if not torch.cuda.is_available():
        print("skipped: attention at 32,768 tokens needs a CUDA GPU, and torch finds none")
        return
    torch.manual_seed(0)
    print(f"\n{GLM}. {torch.cuda.get_device_name()}, torch {torch.__version__}")
    compare(Scores(), GLM, TOKENS, torch.device("cuda"))


if __name__ == "__main__":
    main()
