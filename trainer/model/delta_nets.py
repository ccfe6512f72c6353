"""Gated delta nets in a pack. transformers runs them on flash-linear-attention on a GPU, and else in plain torch."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nibble.core.errors import CheckFailed
from nibble.policy.layers.delta_nets import gated_output, projections
from nibble.policy.layers.sequences import PackPass
from nibble.policy.models.anatomy import Mixer

_CHECK_TOKENS = 150  # Two of the kernel's chunks, and a part of a third.
_TOLERANCE = 0.05


class SampleBySample(nn.Module):
    """A recurrent module would carry its state from one sample of a pack into the next, so it gets them apart."""

    def __init__(self, recurrent: nn.Module) -> None:
        super().__init__()
        self.recurrent = recurrent

    def forward(self, hidden_states: Tensor, pack: PackPass, **unused: Any) -> Tensor:
        if pack.context.count > 1:
            return _by_head(self.recurrent, hidden_states, pack)
        return pack.samples.map(self.recurrent, hidden_states[0])[None]


def _by_head(net: Any, hidden: Tensor, pack: PackPass) -> Tensor:
    """transformers' module in its parts. A rank projects its own tokens, and runs some heads along all the tokens."""
    ranks, sizes = pack.context, [net.key_dim, net.key_dim, net.value_dim]
    heads = [net.num_k_heads, net.num_k_heads, net.num_v_heads]
    mixed, gate, beta, decay = projections(net, hidden)
    filters = [
        ranks.own_heads(weight.reshape(1, count, -1)).reshape(-1, net.conv_kernel_size)
        for weight, count in zip(net.conv1d.weight.split(sizes), heads, strict=True)
    ]
    stock: Any = sys.modules[type(net).__module__]

    def in_samples(beta: Tensor, decay: Tensor, *mixed: Tensor) -> Tensor:
        q, k, v = (
            stock.causal_conv1d_fn(x.flatten(2).mT, own, activation=net.activation).mT.reshape(x.shape)
            for x, own in zip(mixed, filters, strict=True)
        )
        return stock.torch_chunk_gated_delta_rule(q, k, v, g=decay, beta=beta, use_qk_l2norm_in_kernel=True)[0]

    mixed = [x.reshape(hidden.shape[1], count, -1) for x, count in zip(mixed, heads, strict=True)]
    read = ranks.by_token(pack.samples.map(in_samples, *map(ranks.by_head, (beta, decay, *mixed))))
    return gated_output(net, read, gate)


@torch.enable_grad()
def check_delta_rule(mixer: Mixer, dtype: torch.dtype, device: torch.device) -> None:
    """The device's kernel against the CPU's plain torch. No comparison with an engine would show a wrong gradient."""
    from transformers.models.qwen3_next import modeling_qwen3_next

    generator, groups = torch.Generator().manual_seed(0), mixer.heads // mixer.key_heads
    sizes = [(1, mixer.key_dim)] * 2 + [(groups, mixer.value_dim)] * 2 + [(groups,)] * 2
    queries, keys, values, upstream, decay, beta = (
        torch.randn(2, _CHECK_TOKENS, *size, generator=generator, device="cpu").to(dtype) for size in sizes
    )
    given = queries, keys, values, F.logsigmoid(decay.float() + 3), beta.sigmoid()

    def results(inputs: list[Tensor]) -> tuple[Tensor, ...]:
        q, k, v, g, beta = (x.requires_grad_() for x in inputs)
        rule: Any = modeling_qwen3_next.torch_chunk_gated_delta_rule
        output, _ = rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True)
        return output.detach(), *torch.autograd.grad(output, inputs, upstream.to(output))

    found, expected = results([x.to(device, copy=True) for x in given]), results([x.float().clone() for x in given])
    for name, ours, right in zip(("output", "dq", "dk", "dv", "dg", "dbeta"), found, expected, strict=True):
        if not (error := float((ours.float().cpu() - right).norm() / right.norm())) <= _TOLERANCE:
            raise CheckFailed(
                f"on {device}, the gated delta rule's {name} is off plain torch's by {error:.2g}: install the "
                "fla-core and triton that nibble pins, or uninstall fla-core to use plain torch"
            )
