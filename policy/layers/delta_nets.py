"""transformers' gated delta nets in their parts, for passes that its own module cannot make."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nibble.policy.layers.cached import CachedPass
from nibble.policy.layers.sequences import PackPass, take


def projections(net: Any, hidden: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
    """From `[1, tokens, hidden]`: q, k and v before their convolution, the output's gate, beta and the log decay."""
    if hasattr(net, "in_proj_qkvz"):
        *mixed, gate, beta, decay = net.fix_query_key_value_ordering(net.in_proj_qkvz(hidden), net.in_proj_ba(hidden))
    else:
        mixed = list(net.in_proj_qkv(hidden).split([net.key_dim, net.key_dim, net.value_dim], dim=-1))
        gate, beta, decay = net.in_proj_z(hidden), net.in_proj_b(hidden), net.in_proj_a(hidden)
    decay = -net.A_log.float().exp() * F.softplus(decay.float() + net.dt_bias)
    return [x.reshape(hidden.shape[1], -1) for x in mixed], gate, beta[0].sigmoid(), decay[0]


def gated_output(net: Any, read: Tensor, gate: Tensor) -> Tensor:
    gated = net.norm(read.reshape(-1, net.head_v_dim), gate.reshape(-1, net.head_v_dim))
    return net.out_proj(gated.view(1, len(read), -1))


def use_cached_states(model: Any) -> None:
    """The delta nets keep their classes and names, and take a `CachedPass`, or a pack of one sample."""
    for layer in model.model.layers:
        if net := getattr(layer, "linear_attn", None):
            net.forward = _forward.__get__(net)


def _forward(net: nn.Module, hidden_states: Tensor, pack: PackPass | CachedPass, **unused: Any) -> Tensor:
    return (
        _continued(net, hidden_states, pack) if isinstance(pack, CachedPass) else type(net).forward(net, hidden_states)
    )


def _continued(net: Any, hidden: Tensor, pack: CachedPass) -> Tensor:
    stock: Any = sys.modules[type(net).__module__]
    parts, gate, beta, decay = projections(net, hidden)
    mixed, kept, outputs = torch.cat(parts, dim=1), net.conv_kernel_size - 1, []
    at_first = (
        mixed.new_zeros(kept, mixed.shape[1]),
        decay.new_zeros(net.num_v_heads, net.head_k_dim, net.head_v_dim),
    )
    for group, batch in zip(pack.groups, pack.own_sequences, strict=True):
        spans, is_real = [pack.spans[at] for at in group], batch.seen[:, :, None] > 0
        before, matrices = map(torch.stack, zip(*(s.states.get(net.layer_idx, at_first) for s in spans), strict=True))
        inputs = torch.cat([before, take(mixed, batch.queries)], dim=1)
        convolved = stock.causal_conv1d_fn(inputs.mT, net.conv1d.weight[:, 0], activation=net.activation).mT[:, kept:]
        q, k, v = convolved.split([net.key_dim, net.key_dim, net.value_dim], dim=2)
        rule = stock.torch_chunk_gated_delta_rule if q.shape[1] > 1 else stock.torch_recurrent_gated_delta_rule
        read, matrices = rule(
            q.unflatten(2, (net.num_k_heads, -1)),
            k.unflatten(2, (net.num_k_heads, -1)),
            v.unflatten(2, (net.num_v_heads, -1)),
            g=take(decay, batch.queries) * is_real,  # With neither decay nor beta, padding leaves the state alone.
            beta=take(beta, batch.queries) * is_real,
            initial_state=matrices,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        for span, own, matrix in zip(spans, inputs, matrices, strict=True):  # A view would keep the batch alive.
            span.states[net.layer_idx] = own[span.new : span.new + kept].clone(), matrix.clone()
        outputs.append(read.flatten(0, 1))
    return gated_output(net, pack.in_order(outputs), gate)
