"""GLM-5's and DeepSeek V3.2's attention on our sparse core. The modules, their names and the cache stay the same.

For these models, transformers turns the mask into running counts of real tokens, `[batch, 1 + keys]`, or into one row
of counts for a pack. The counts are negative where a static cache is still empty.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as stock

from nibble.core.errors import InputError
from nibble.policy.kernels.cpu import attention as cpu_attention
from nibble.policy.layers import fused_attention
from nibble.policy.layers.cached import CachedPass
from nibble.policy.layers.sequences import PackLayout, PackPass, Sequences, take
from nibble.policy.layers.sparse_attention import Selection, attend_in, select_in
from nibble.policy.layers.stripes import Stripes

Rotation = tuple[Tensor, Tensor]
UpProjections = tuple[Tensor, Tensor, Tensor]
_ALONE = Stripes()


def use_sparse_core(model: nn.Module) -> None:
    """Leaves other architectures as they are."""
    for module in model.modules():
        if isinstance(module, stock.GlmMoeDsaModel | deepseek.DeepseekV32Model):
            module.register_forward_pre_hook(_check_inputs, with_kwargs=True)
        elif ours := _IN_PLACE_OF.get(type(module)):
            module.__class__ = ours


def _check_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim != 2:
        raise InputError(
            f"attention_mask is {list(mask.shape)}, and sparse attention takes only a padding mask: "
            "pass [batch, tokens], or cu_seq_lens_q for a pack"
        )
    if kwargs.get("output_attentions", model.config.output_attentions):
        raise InputError("sparse attention never holds all of its weights: leave out output_attentions")
    if model.training and model.config.attention_dropout:
        raise InputError(f"attention_dropout is {model.config.attention_dropout}, and nibble has none: set it to 0")


class SparseAttention(stock.GlmMoeDsaAttention):
    """Absorbed MLA: `kv_b_proj` acts on queries and outputs, so the latent keys are never expanded for each head."""

    is_portable = False
    """Whether it keeps to plain torch on a GPU too."""

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor,
        cache: Any = None,
        prev_topk_indices: Selection | None = None,
        pack: PackPass | CachedPass | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Selection | None]:
        (samples, length), cache = hidden_states.shape[:2], None if pack else cache
        query_latent = self.q_a_layernorm(self.q_a_proj(hidden_states))
        queries = self.q_b_proj(query_latent).unflatten(2, (-1, self.qk_head_dim))  # A rank may have only some heads.
        q_plain, q_rotary = queries.split([self.qk_nope_head_dim, self.qk_rope_head_dim], dim=-1)
        latent, k_rotary = self.kv_a_proj_with_mqa(hidden_states).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        latent, k_rotary = self.kv_a_layernorm(latent)[:, None], _rotate(k_rotary[:, :, None], position_embeddings)
        k_rotary = k_rotary.transpose(1, 2)  # [samples, 1, length, dim], as the cache holds it
        if cache is not None:
            latent, k_rotary = cache.update(latent, k_rotary, self.layer_idx, kwargs=kwargs)
        keys = torch.cat([latent, k_rotary], dim=-1)[:, 0]

        is_padded = pack is None and attention_mask.ndim == 2
        if pack:
            batches = pack.own_sequences
        elif is_padded:
            batches = [_padded(attention_mask, length, keys.shape[1])]
        elif keys.shape[:2] == (1, length):
            batches = PackLayout.of(kwargs["cu_seq_lens_q"].to(keys.device, torch.long).diff()).sequences
        else:
            raise InputError("cu_seq_lens_q describes one row of tokens with nothing cached: pass one row and no cache")
        selection = prev_topk_indices
        if self.indexer is not None and (not isinstance(pack, CachedPass) or pack.stores_index_keys):
            known, counts = pack.selections if pack else {}, attention_mask if is_padded else None
            if self.layer_idx not in known:
                known[self.layer_idx] = self.indexer(
                    hidden_states, query_latent, position_embeddings, counts, cache, batches, pack
                )
            selection = known[self.layer_idx]

        up_projections = pack.store.up_projections if isinstance(pack, CachedPass) else {}
        if self.layer_idx not in up_projections:
            up_projections[self.layer_idx] = self._up_projections(latent)
        key_up, value_up, value_bias = up_projections[self.layer_idx]
        absorbed = torch.einsum("blhd,rhd->blhr", q_plain, key_up)
        queries = torch.cat([absorbed, _rotate(q_rotary, position_embeddings).to(absorbed.dtype)], dim=-1)
        # A rank takes all heads of some queries, so that no two ranks gather the same keys.
        tensor, keys = (pack.tensor, pack.all_keys(self.layer_idx, keys[0])) if pack else (_ALONE, keys.flatten(0, 1))
        queries = tensor.by_token(queries.flatten(0, 1))
        core = fused_attention.attend_in if _is_fused(self, queries) else attend_in
        if isinstance(pack, CachedPass) and pack.is_for_cpu_kernel(batches[0]):  # The longest come first.
            core = _decode_on_cpu
        read = core(batches, queries, keys, self.kv_lora_rank, self.scaling, selection)
        read = tensor.by_head(read.unflatten(1, (-1, self.kv_lora_rank)))
        values = torch.einsum("blhr,rhd->blhd", read.unflatten(0, (samples, length)), value_up) + value_bias
        if is_padded:  # Padding reads no value, so it gets none of their bias.
            values = values * (batches[0].seen > 0)[:, :, None, None]
        return self.o_proj(values.flatten(2)), None, selection

    def _up_projections(self, like: Tensor) -> UpProjections:
        """`kv_b_proj` as two `[rank, heads, dim]` and the values' bias. The keys' bias would cancel in the softmax.

        Reading its weight would skip any hook or wrapper that adds a LoRA, so it is called, on the identity and on
        zero. A wrapper's dropout therefore drops the same channels for every token.
        """
        if any("ALora" in type(variant).__name__ for variant in getattr(self.kv_b_proj, "lora_variant", {}).values()):
            raise InputError("an activated LoRA differs by token, and kv_b_proj cannot: leave it out of target_modules")
        basis = F.pad(torch.eye(self.kv_lora_rank, dtype=like.dtype, device=like.device), (0, 0, 0, 1))
        images = self.kv_b_proj(basis[None])[0].unflatten(1, (-1, self.qk_nope_head_dim + self.v_head_dim))
        key_up, value_up = (images[:-1] - images[-1]).split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
        return key_up, value_up, images[-1, :, self.qk_nope_head_dim :]


class ChunkedIndexer(stock.GlmMoeDsaIndexer):
    """It only ranks keys, so constant factors are left out."""

    interleaves, is_portable = True, False

    @torch.no_grad()
    def forward(
        self,
        hidden: Tensor,
        query_latent: Tensor,
        rotation: Rotation,
        counts: Tensor | None,
        cache: Any,
        batches: list[Sequences],
        pack: PackPass | CachedPass | None,
    ) -> Selection | None:
        """`counts` is None for a pack."""
        is_short = all(batch.keys.shape[1] <= self.index_topk for batch in batches)
        if is_short and cache is None and not isinstance(pack, CachedPass):
            return None
        keys = _rotate(self.k_norm(self.wk(hidden))[:, :, None], rotation, self.interleaves)[:, :, 0]
        if counts is not None:
            keys = stock.prepare_indexer_keys(keys, counts)
            if cache is not None:
                keys = cache.update_compressed_states(keys, self.layer_idx, counts, hidden.shape[1])
        if pack:
            keys = pack.all_keys((self.layer_idx, "index"), keys[0])[None]
        if is_short:
            return None
        if pack:
            hidden, query_latent, cos, sin = (pack.tensor.own(x[0])[None] for x in (hidden, query_latent, *rotation))
            rotation = cos, sin
        queries = self.wq_b(query_latent).unflatten(2, (self.n_heads, -1))
        queries = _rotate(queries, rotation, self.interleaves).flatten(0, 1)
        weights = self.weights_proj(
            hidden.to(torch.promote_types(hidden.dtype, self.weights_proj.weight.dtype))
        ).flatten(0, 1)
        select = fused_attention.select_in if _is_fused(self, queries) else select_in
        return [
            select(batch, queries, take(keys[0], batch.keys) if counts is None else keys, weights, self.index_topk)
            for batch in batches
        ]


class DeepseekAttention(SparseAttention):
    """Its layers share no selection."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)[:2]


class DeepseekIndexer(ChunkedIndexer):
    interleaves = False


_IN_PLACE_OF: dict[type, type] = {
    stock.GlmMoeDsaAttention: SparseAttention,
    stock.GlmMoeDsaIndexer: ChunkedIndexer,
    deepseek.DeepseekV32Attention: DeepseekAttention,
    deepseek.DeepseekV32Indexer: DeepseekIndexer,
}


def _is_fused(module: SparseAttention | ChunkedIndexer, queries: Tensor) -> bool:
    return not module.is_portable and fused_attention.suits(queries.dtype, queries.device)


def _decode_on_cpu(
    batches: list[Sequences], queries: Tensor, keys: Tensor, value_dim: int, scale: float, selection: Selection | None
) -> Tensor:
    """As `attend_in`, for a token of each sequence, in order."""
    (batch,), (chosen,) = batches, selection or [None]
    slots, seen = batch.keys, batch.seen
    if chosen is not None:  # One that sees few keys has chosen any others too, and those now come last.
        slots, seen = slots.gather(1, chosen[:, 0].sort().values.long()), seen.clamp(max=chosen.shape[2])
    tables, keys = (batch.queries, slots, seen), keys[:, None]
    return cpu_attention.attend(queries, keys, keys[..., :value_dim], tables, scale).flatten(1)


def _padded(counts: Tensor, length: int, width: int) -> Sequences:
    """For `length` queries a sample, and a cache of `width` places a sample."""
    samples, device = len(counts), counts.device
    ranks = torch.arange(counts.shape[1] - 1, device=device).repeat(samples, 1)
    places = torch.searchsorted(counts.contiguous(), ranks, right=True) - 1 + counts[:, :1]  # Of each real token.
    keys = places.clamp(max=width - 1) + width * torch.arange(samples, device=device)[:, None]
    seen = counts[:, -length:] * (counts[:, -length - 1 :].diff() > 0)
    return Sequences(torch.arange(samples * length, device=device).view(samples, length), keys, seen)


def _rotate(x: Tensor, rotation: Rotation, interleaved: bool = True) -> Tensor:
    """Turns the first channels of `[samples, length, heads, dim]`, in pairs: of neighbours, or of the two halves."""
    cos, sin = (table.chunk(2, dim=-1)[0][:, :, None] for table in rotation)
    end = 2 * cos.shape[-1]
    even, odd = (x[..., 0:end:2], x[..., 1:end:2]) if interleaved else x[..., :end].chunk(2, dim=-1)
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin, x[..., end:]], dim=-1)
