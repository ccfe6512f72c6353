"""A frozen linear layer whose weights stay in 4 bits."""

import torch
from torch import Tensor, nn

from nibble.policy.quant.stacks import Stack


class PackedLinear(nn.Linear):
    """It is an `nn.Linear` for other libraries to find, and `stack` holds its one matrix.

    They read a type and a device from `weight`, which has no columns, so that whatever computes with it fails.
    """

    def __init__(self, stack: Stack, activations: torch.dtype) -> None:
        nn.Module.__init__(self)
        _, self.out_features, self.in_features = stack.shape
        self.stack = stack
        self.register_buffer("weight", torch.empty(self.out_features, 0, dtype=activations), persistent=False)
        self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        result = self.stack(rows, [len(rows)]).view(*x.shape[:-1], self.out_features)
        return result if self.bias is None else result + self.bias.to(result.dtype)
