"""GLM's sparse attention. SGLang's indexer, its cache of keys and the attention over the chosen keys are FP8 kernels.

The layers, their weights and the passing of a choice to the layers that share it remain SGLang's. A choice is
`[tokens, at most index_topk]` of slots in the KV cache, with -1 where a token has fewer keys to choose from.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.rotary_embedding import factory as rope_factory
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod
from torch import Tensor

from nibble_sglang_cpu.patching import replace, wrap

_CHUNK_FLOATS = 2**22  # The bound on what a chunk of queries gathers, unless a single query needs more.
# Other models' variations on the indexer, which `_choose_keys` does not compute.
_VARIATIONS = ("skip_rope", "num_init_tokens", "num_local_tokens", "ssmax_scaling_s", "linear_gate")


def install() -> None:
    # The CPU's factory builds only YaRN. The general one's rotations run in torch.
    replace(rope_factory, "get_rope_cpu", lambda *arguments: rope_factory.get_rope(*arguments[:-1]))
    # The cache holds latents, and only the absorbed form of MLA reads them as they are.
    AttentionBackendRegistry.register("torch_native", lambda attention, batch: AttnForwardMethod.MLA)
    # The stock pool keeps the indexer's keys in FP8, 128 wide, in pages of 64.
    replace(KVCacheConfigurator, "_build_dsa_kv_pool", _build_pool)
    wrap(Indexer, "__init__", _build_indexer)
    replace(Indexer, "forward_native", _choose_keys)
    wrap(TorchNativeAttnBackend, "forward", _attend)


def _build_pool(configurator: Any, *, max_total_num_tokens: int, **unused: Any) -> Any:
    """The indexer's keys lie in the same slots as the latents, so whatever shares or frees a slot covers both."""
    pool = configurator._build_mla_kv_pool(max_total_num_tokens=max_total_num_tokens, mla_pool_class=MLATokenToKVPool)
    with pool.memory_saver_adapter.region(GPU_MEMORY_TYPE_KV_CACHE):
        shape = (pool.layer_num, pool.size + pool.page_size, configurator.model_config.index_head_dim)
        pool.indexer_keys = torch.zeros(shape, dtype=pool.dtype)
    return pool


def _build_indexer(build: Callable[..., None], indexer: Any, *args: Any, **kwargs: Any) -> None:
    build(indexer, *args, **kwargs)
    for variation in _VARIATIONS:
        if getattr(indexer, variation) not in (None, 0):
            raise NotImplementedError(f"the CPU server has GLM's indexer only, and this model's has {variation}")
    indexer.weights_proj.to(torch.get_default_dtype())  # It is built in bf16, even in an fp32 model.


def _choose_keys(
    indexer: Any, x: Tensor, q_lora: Tensor, positions: Tensor, forward_batch: Any, layer_id: int, **unused: Any
) -> Tensor:
    """Scores only rank keys, so constant factors are left out, as is the rotation that prepares them for FP8."""
    backend = get_attn_backend()
    cache = backend.token_to_kv_pool.indexer_keys[layer_id]
    queries = indexer.wq_b(q_lora)[0].unflatten(1, (indexer.n_heads, -1))
    keys = indexer.k_norm(indexer.wk(x)[0])[:, None]
    rotary = slice(indexer.rope_head_dim)
    queries[..., rotary], keys[..., rotary] = indexer.rotary_emb(positions, queries[..., rotary], keys[..., rotary])
    cache[forward_batch.out_cache_loc] = keys[:, 0]

    requests = forward_batch.req_pool_indices
    if not forward_batch.forward_mode.is_decode():
        requests = requests.repeat_interleave(forward_batch.extend_seq_lens)
    width = int(positions.max()) + 1
    head_weights = indexer.weights_proj(x)[0]

    def choose(rows: slice) -> Tensor:
        is_future = torch.arange(width) > positions[rows, None]
        slots = backend.req_to_token_pool.req_to_token[requests[rows], :width].long().masked_fill_(is_future, -1)
        if width <= indexer.index_topk:
            return slots
        by_head = (queries[rows].float() @ _read(cache, slots).mT).relu_()  # [queries, heads, width]
        scores = (head_weights[rows, None].float() @ by_head)[:, 0].masked_fill_(is_future, -torch.inf)
        scores.add_(torch.arange(width), alpha=1e-30)  # Of scores that ReLU made 0, the trainer takes the latest.
        return slots.gather(1, scores.topk(indexer.index_topk).indices)

    return _in_chunks(choose, len(x), width * (indexer.n_heads + indexer.head_dim))


def _attend(
    dense: Callable[..., Tensor],
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    save_kv_cache: bool = True,
    topk_indices: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """All heads of `q`, `[tokens, heads, dim]`, read the same latents, whose first channels are the values."""
    pool = backend.token_to_kv_pool
    if not hasattr(pool, "indexer_keys"):
        return dense(backend, q, k, v, layer, forward_batch, save_kv_cache, **others)
    if topk_indices is None or others:
        raise NotImplementedError(f"sparse attention needs the indexer's choice and no more, and got {list(others)}")
    cache = pool.get_key_buffer(layer.layer_id)[:, 0]
    if save_kv_cache:
        cache[forward_batch.out_cache_loc] = k[:, 0]

    def attend(rows: slice) -> Tensor:
        latents = _read(cache, topk_indices[rows])
        scores = (q[rows].float() @ latents.mT).mul_(layer.scaling)
        weights = scores.masked_fill_(topk_indices[rows, None] < 0, -torch.inf).softmax(-1)
        return (weights @ latents[..., : layer.v_head_dim]).to(q.dtype)

    return _in_chunks(attend, len(q), topk_indices.shape[1] * (q.shape[1] + q.shape[2])).flatten(1)


def _read(cache: Tensor, slots: Tensor) -> Tensor:
    """`[queries, keys, dim]` in fp32. Padding repeats a query's first key, because an unused slot may hold NaN."""
    slots = torch.where(slots < 0, slots[:, :1], slots)
    return cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).float()


def _in_chunks(compute: Callable[[slice], Tensor], queries: int, floats_per_query: int) -> Tensor:
    size = max(1, _CHUNK_FLOATS // floats_per_query)
    return torch.cat([compute(slice(start, start + size)) for start in range(0, queries, size)])
