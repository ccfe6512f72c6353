"""Attention with sinks, or with a separate cache for the layers that have windows. SGLang's torch code has neither."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.layers.attention import torch_native_backend as stock
from torch import Tensor

from nibble_sglang_cpu.patching import wrap


def install() -> None:
    wrap(model_hook, "attention_backends_of", _as_if_on_triton)
    for phase in ("forward_extend", "forward_decode"):
        wrap(stock.TorchNativeAttnBackend, phase, _attend)


def _as_if_on_triton(backends_of: Callable[[Any], Any], view: Any) -> Any:
    """For these two, SGLang accepts only the backends that it knows to have what this file adds."""
    is_choosy = model_config_of(view).hf_config.architectures[0].startswith(("GptOss", "Gemma4"))
    return ("triton", "triton") if is_choosy else backends_of(view)


def _attend(
    plain: Callable[..., Tensor],
    backend: Any,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    layer: Any,
    batch: Any,
    save_kv_cache: bool = True,
    sinks: Tensor | None = None,
) -> Tensor:
    if sinks is None and not backend.use_sliding_window_kv_pool:
        return plain(backend, q, k, v, layer, batch, save_kv_cache)
    if save_kv_cache and k is not None:
        in_window = stock.window_write_locs(backend.runner_ids, backend.swa_out_cache_loc)
        backend.kv_layers.layer(layer.layer_id).store(
            layer, stock.KVWriteLoc(batch.out_cache_loc, window_locs=in_window), k, v
        )
    cache, window = backend.kv_layers.read(layer.layer_id), layer.sliding_window_size
    has_window = window is not None and window > -1  # It counts the keys before a token's own.
    lengths = [1] * len(q) if batch.forward_mode.is_decode() else batch.extend_seq_lens_cpu
    queries = q.reshape(len(q), layer.tp_k_head_num, -1, layer.qk_head_dim).float()  # [tokens, key heads, group, dim]
    outputs = []
    for own, request, end in zip(queries.split(lengths), batch.req_pool_indices, batch.seq_lens.tolist(), strict=True):
        start = max(0, end - len(own) - window) if has_window else 0
        slots = backend.req_to_token_pool.req_to_token[request, start:end].long()
        if has_window and backend.use_sliding_window_kv_pool:
            slots = backend.runner_ids.ids_in(stock.IdSpaceKind.SLIDING_WINDOW, slots)
        distance = torch.arange(end - len(own), end)[:, None] - torch.arange(start, end)
        scores = torch.einsum("qhgd,khd->hgqk", own, cache.key()[slots].float()) * layer.scaling
        scores.masked_fill_((distance < 0) | (distance > (window if has_window else end)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.float().view(*scores.shape[:2], 1, 1))
        outputs.append(torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), cache.value()[slots].float()))
    return torch.cat(outputs).flatten(1).to(q.dtype)
