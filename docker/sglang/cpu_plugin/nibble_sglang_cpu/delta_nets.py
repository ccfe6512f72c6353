"""The gated delta nets of Qwen3.5 and Qwen3-Next, a token at a time. The layers and the states are SGLang's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble_sglang_cpu.patching import declare, replace, take_general_paths


def install() -> None:
    declare("fused_sigmoid_mul_cpu", "fused_qk_gemma_rmsnorm_cpu", "fused_qk_gemma_rmsnorm_with_gate_cpu")
    declare("fused_qkvzba_split_reshape_cat_contiguous_cpu", "fused_gdn_gating_cpu")
    declare("fused_sigmoid_gating_delta_rule_update_cpu")

    from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
    from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
    from sglang.srt.models import qwen2_moe

    replace(GDNAttnBackend, "forward_extend", _mix)
    replace(GDNAttnBackend, "forward_decode", _mix)
    replace(FusedRMSNormGated, "forward", _gated_norm)
    replace(qwen2_moe, "fused_gate_sigmoid_mul_add", _add_shared_expert)
    qwen = take_general_paths("sglang.srt.models.qwen3_5")
    qwen._GDN_FUSED_QKVZBA_RATIOS = ()
    replace(qwen, "fused_sigmoid_mul", lambda x, gate, inplace: x * gate.reshape(x.shape).sigmoid())


def _add_shared_expert(
    hidden: Tensor, gate: Tensor, shared: Tensor, routed: Tensor, *others: Any, **named: Any
) -> None:
    routed += (hidden @ gate.flatten()).sigmoid()[:, None] * shared


def _gated_norm(norm: Any, x: Tensor, g: Tensor, *unused: Any) -> Tensor:
    return (F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps) * F.silu(g.float())).to(x.dtype)


def _mix(
    backend: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **unused: Any
) -> Tensor:
    """`[1, tokens, heads, value]`. Each request goes on from the state in its slot, unless it has no prefix."""
    pool, slots = backend.state_layer_cache(layer.layer_id), backend.forward_metadata.mamba_cache_indices.tolist()
    is_decode = forward_batch.forward_mode.is_decode()
    lengths = [1] * len(slots) if is_decode else forward_batch.extend_seq_lens_cpu
    decay = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    outputs = []
    for index, (x, kept, beta) in enumerate(
        zip(*(t.split(lengths) for t in (mixed_qkv, decay, b.float().sigmoid())), strict=True)
    ):
        window, state = pool.conv[0][slots[index]], pool.temporal[slots[index]]
        if not (is_decode or forward_batch.extend_prefix_lens_cpu[index]):
            window.zero_()
            state.zero_()
        seen = torch.cat([window.float(), x.float().T], dim=1)  # [channels, kernel - 1 + tokens]
        window.copy_(seen[:, len(x) :])
        mixed = F.silu((seen.unfold(1, layer.conv_weights.shape[1], 1) * layer.conv_weights[:, None]).sum(2)).T
        outputs += _recur(layer, mixed, kept, beta, state)
    return torch.stack(outputs)[None].to(mixed_qkv.dtype)


def _recur(layer: Any, mixed: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> list[Tensor]:
    """`state` is `[heads, value, key]`, and is changed in place."""

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(1, (layer.num_k_heads, -1)).repeat_interleave(layer.num_v_heads // layer.num_k_heads, dim=1)
        return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    q, k, v = mixed.split([layer.q_dim, layer.k_dim, layer.v_dim], dim=1)
    q, k, v, outputs = unit(q) * layer.head_k_dim**-0.5, unit(k), v.unflatten(1, (layer.num_v_heads, -1)), []
    for at in range(len(mixed)):
        state *= decay[at, :, None, None]
        error = beta[at, :, None, None] * (v[at, :, :, None] - state @ k[at, :, :, None])
        state += error * k[at, :, None]
        outputs.append((state @ q[at, :, :, None])[..., 0])
    return outputs
