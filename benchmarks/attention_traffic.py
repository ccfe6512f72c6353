"""The bytes that sparse attention moves on one GPU for a flagship pack, counted on the meta device.

The peer is plain torch with a quarter of the heads and every query, each gathering its own keys. An operator reads its
inputs and writes its outputs, but a table that is gathered from, or added into, counts only for the rows concerned.
A fused kernel counts for all that its programs load and store, as if no cache helped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nibble.policy.kernels.gpu import triton_attention
from nibble.policy.layers import fused_attention, sparse_attention
from nibble.policy.layers.sequences import PackLayout, Sequences

from support.contest import Scores

TOKENS, TP, LAYERS, INDEXERS, TARGET = 32_768, 4, 78, 21, 0.1
HEADS, DIM, VALUE_DIM, INDEX_HEADS, INDEX_DIM, TOP_K = 64, 576, 512, 32, 128, 2048
_BY_ROWS = ("index_select", "gather", "index_add_")


class Traffic(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if not (operator.is_view or name == "_unsafe_view" or "empty" in name):
            touched = args[name in _BY_ROWS :], () if name == "index_add_" else result
            self.bytes += sum(one.nbytes for one in tree_leaves(touched) if isinstance(one, Tensor))
        return result


class Counted:
    """Stands in for a kernel. `moved` gives its bytes from the number of programs and its arguments."""

    def __init__(self, traffic: Traffic, moved: Callable[..., int]) -> None:
        self._traffic, self._moved = traffic, moved

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        def launch(*tensors: Tensor, **arguments: Any) -> None:
            self._traffic.bytes += self._moved(grid[0], *tensors, **arguments)

        return launch


def attention_bytes(read: int, programs: int, *tensors: Tensor, rows: Tensor, **unused: Any) -> int:
    """`read` is how many keys all queries read together. Each block of heads loads them, with their two indices."""
    a_key = 2 * DIM + 12 + 4 * DIM * (len(tensors) > 4)  # Backward adds to its gradient in fp32.
    return programs // rows.numel() * read * a_key + sum(tensor.nbytes for tensor in tensors)


def indexer_bytes(programs: int, *tensors: Tensor, HEIGHT: int, KEYS: int, **unused: Any) -> int:
    return programs * (HEIGHT * INDEX_HEADS * (2 * INDEX_DIM + 4) + KEYS * (2 * INDEX_DIM + 4 * HEIGHT))


def pack_bytes(core: Any, batch: Sequences, heads: int, traffic: Traffic) -> int:
    """With each layer's forward pass twice, as it is recomputed."""
    batch = Sequences(batch.queries.to("meta"), batch.keys.to("meta"), batch.seen.to("meta"), batch.stride)
    make, own = partial(torch.empty, dtype=torch.bfloat16, device="meta"), batch.queries.numel()
    queries, keys = make(own, heads, DIM).requires_grad_(), make(TOKENS, DIM).requires_grad_()
    index = make(own, INDEX_HEADS, INDEX_DIM), make(1, TOKENS, INDEX_DIM), make(own, INDEX_HEADS)
    with traffic:
        chosen = core.select_in(batch, *index, TOP_K)
        selecting, traffic.bytes = traffic.bytes, 0
        for _ in range(2):
            output = core.attend_in([batch], queries, keys, VALUE_DIM, 1.0, [chosen])
        torch.autograd.grad(output, (queries, keys), output)
    # In each of three passes, both are sorted by rank, sent, and sorted back.
    traded = 3 * 6 * (queries.nbytes + output.nbytes) * (batch.stride > 1)
    return INDEXERS * selecting + LAYERS * (traffic.bytes + traded)


def main() -> None:
    (whole,), scores = PackLayout.of(torch.tensor([TOKENS])).sequences, Scores()
    with mock.patch.object(sparse_attention, "_masked_up_to", lambda *sizes: 1):
        plain = pack_bytes(sparse_attention, whole, HEADS // TP, Traffic())
    own, traffic = whole.striped(TP - 1, TP), Traffic()
    attending = Counted(traffic, partial(attention_bytes, int(own.seen.clamp(max=TOP_K).sum())))
    kernels: dict[str, Any] = dict(
        attend=attending, attend_backward=attending, index_scores=Counted(traffic, indexer_bytes)
    )
    with (
        mock.patch.multiple(triton_attention, **kernels),
        mock.patch.multiple(fused_attention, check_attention=mock.DEFAULT, check_indexer=mock.DEFAULT),
    ):
        fused = pack_bytes(fused_attention, own, HEADS, traffic)
    line = f"GLM-5.2, {TOKENS:,} tokens, tp {TP}: {fused / 1e12:.1f} TB fused, against {plain / 1e12:.1f} TB"
    scores.judge(f"{line}, or {fused / plain:.3f}x. Target {TARGET}x", fused <= TARGET * plain)
    scores.finish()


if __name__ == "__main__":
    main()
