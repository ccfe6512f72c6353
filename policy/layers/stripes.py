"""Ranks that share one pack. Each has every n-th token, so early and late tokens are spread evenly."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Stripes:
    """This is rank `index` of the `count` in `group`. Tensors have their tokens first, and then any heads."""

    group: Any = None
    index: int = 0
    count: int = 1

    def own(self, x: Tensor) -> Tensor:
        return x[self.index :: self.count]

    def all_tokens(self, x: Tensor) -> Tensor:
        """From each rank's own."""
        if self.count == 1:
            return x
        return _Traded.apply(x.expand(self.count, *x.shape), self.group).transpose(0, 1).flatten(0, 1)

    def by_head(self, x: Tensor) -> Tensor:
        """From all heads of its own tokens to its own heads of all tokens."""
        if self.count == 1:
            return x
        return _Traded.apply(self._shares(x).transpose(0, 1), self.group).transpose(0, 1).flatten(0, 1)

    def by_token(self, x: Tensor) -> Tensor:
        """The way back."""
        if self.count == 1:
            return x
        return _Traded.apply(x.unflatten(0, (-1, self.count)).transpose(0, 1), self.group).transpose(0, 1).flatten(1, 2)

    def own_heads(self, x: Tensor) -> Tensor:
        """Of something that every rank has whole, the heads that `by_head` gives this one."""
        return self._shares(x)[:, self.index]

    def _shares(self, x: Tensor) -> Tensor:
        """Where the ranks do not divide the key heads, each is repeated for those that read it."""
        if (copies := self.count // math.gcd(self.count, x.shape[1])) > 1:
            x = x[:, :, None].expand(*x.shape[:2], copies, *x.shape[2:]).flatten(1, 2)
        return x.unflatten(1, (self.count, -1))


class _Traded(torch.autograd.Function):
    """Rank i's j-th part becomes rank j's i-th, which is its own transpose."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, sent = group, parts.contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Traded.apply(grad, ctx.group), None
