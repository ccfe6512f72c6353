"""transformers' GLM attention on our sparse core. The modules, their names and the cache's contents stay the same.

For this model, transformers turns the mask into running counts of real tokens, `[batch, 1 + keys]`, or into one row
of counts for a pack. The counts are negative where a static cache is still empty.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as stock

from policy.errors import InputError
from policy.sequences import PackLayout, Sequences, take
from policy.sparse_attention import Selection, attend_in, select_in

Rotation = tuple[Tensor, Tensor]
UpProjections = tuple[Tensor, Tensor, Tensor]


@dataclass
class Decoding:
    """Given as `decoding=` to every pass that extends one cache, it saves work. No weight may change meanwhile."""

    longest: int
    """The most tokens that a sample will have cached. If all can be attended to, no indexer runs."""
    up_projections: dict[int, UpProjections] = field(default_factory=dict)
    batches: list[Sequences] = field(default_factory=list)
    """Of the present pass."""


def use_sparse_core(model: nn.Module) -> None:
    """Leaves other architectures as they are."""
    for module in model.modules():
        if isinstance(module, stock.GlmMoeDsaModel):
            module.register_forward_pre_hook(_check_inputs, with_kwargs=True)
        elif isinstance(module, stock.GlmMoeDsaAttention):
            module.__class__ = SparseAttention
        elif isinstance(module, stock.GlmMoeDsaIndexer):
            module.__class__ = ChunkedIndexer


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

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor,
        cache: Any = None,
        prev_topk_indices: Selection | None = None,
        decoding: Decoding | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Selection | None]:
        samples, length = hidden_states.shape[:2]
        query_latent = self.q_a_layernorm(self.q_a_proj(hidden_states))
        queries = self.q_b_proj(query_latent).unflatten(2, (self.num_heads, -1))
        q_plain, q_rotary = queries.split([self.qk_nope_head_dim, self.qk_rope_head_dim], dim=-1)
        latent, k_rotary = self.kv_a_proj_with_mqa(hidden_states).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        latent, k_rotary = self.kv_a_layernorm(latent)[:, None], _rotate(k_rotary[:, :, None], position_embeddings)
        k_rotary = k_rotary.transpose(1, 2)  # [samples, 1, length, dim], as the cache holds it
        if cache is not None:
            latent, k_rotary = cache.update(latent, k_rotary, self.layer_idx, kwargs=kwargs)
        keys = torch.cat([latent, k_rotary], dim=-1)[:, 0]

        if decoding and self.layer_idx:
            batches = decoding.batches
        elif attention_mask.ndim == 2:
            batches = [_padded(attention_mask, length, keys.shape[1])]
        elif keys.shape[:2] == (1, length):
            batches = PackLayout.of(kwargs["cu_seq_lens_q"].to(keys.device, torch.long).diff()).sequences
        else:
            raise InputError("cu_seq_lens_q describes one row of tokens with nothing cached: pass one row and no cache")
        selection = prev_topk_indices
        if self.indexer is not None and not (decoding and decoding.longest <= self.indexer.index_topk):
            selection = self.indexer(hidden_states, query_latent, position_embeddings, attention_mask, cache, batches)

        up_projections = (decoding and decoding.up_projections.get(self.layer_idx)) or self._up_projections(latent)
        if decoding and cache is not None:
            decoding.up_projections[self.layer_idx] = up_projections
        if decoding:
            decoding.batches = batches
        key_up, value_up, value_bias = up_projections
        absorbed = torch.einsum("blhd,rhd->blhr", q_plain, key_up)
        queries = torch.cat([absorbed, _rotate(q_rotary, position_embeddings).to(absorbed.dtype)], dim=-1)
        read = attend_in(batches, queries.flatten(0, 1), keys.flatten(0, 1), self.kv_lora_rank, self.scaling, selection)
        values = torch.einsum("blhr,rhd->blhd", read.view(samples, length, self.num_heads, -1), value_up) + value_bias
        if attention_mask.ndim == 2:  # Padding reads no value, so it gets none of their bias.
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
        images = self.kv_b_proj(basis[None])[0].unflatten(1, (self.num_heads, -1))
        key_up, value_up = (images[:-1] - images[-1]).split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
        return key_up, value_up, images[-1, :, self.qk_nope_head_dim :]


class ChunkedIndexer(stock.GlmMoeDsaIndexer):
    """It only ranks keys, so constant factors are left out."""

    @torch.no_grad()
    def forward(
        self,
        hidden: Tensor,
        query_latent: Tensor,
        rotation: Rotation,
        counts: Tensor,
        cache: Any,
        batches: list[Sequences],
    ) -> Selection | None:
        keys = _rotate(self.k_norm(self.wk(hidden))[:, :, None], rotation)[:, :, 0]
        unpadded = stock.prepare_indexer_keys(keys, counts)
        if cache is not None:
            unpadded = cache.update_compressed_states(unpadded, self.layer_idx, counts, hidden.shape[1])
        if batches[0].keys.shape[1] <= self.index_topk:
            return None
        queries = _rotate(self.wq_b(query_latent).unflatten(2, (self.n_heads, -1)), rotation).flatten(0, 1)
        weights = self.weights_proj(
            hidden.to(torch.promote_types(hidden.dtype, self.weights_proj.weight.dtype))
        ).flatten(0, 1)
        return [
            select_in(
                batch, queries, unpadded if counts.ndim == 2 else take(keys[0], batch.keys), weights, self.index_topk
            )
            for batch in batches
        ]


def _padded(counts: Tensor, length: int, width: int) -> Sequences:
    """For `length` queries a sample, and a cache of `width` places a sample."""
    samples, device = len(counts), counts.device
    ranks = torch.arange(counts.shape[1] - 1, device=device).repeat(samples, 1)
    places = torch.searchsorted(counts.contiguous(), ranks, right=True) - 1 + counts[:, :1]  # Of each real token.
    keys = places.clamp(max=width - 1) + width * torch.arange(samples, device=device)[:, None]
    seen = counts[:, -length:] * (counts[:, -length - 1 :].diff() > 0)
    return Sequences(torch.arange(samples * length, device=device).view(samples, length), keys, seen)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turns the first channels of `[samples, length, heads, dim]`, in interleaved pairs."""
    cos, sin = (table.chunk(2, dim=-1)[0][:, :, None] for table in rotation)
    end = 2 * cos.shape[-1]
    even, odd = x[..., 0:end:2], x[..., 1:end:2]
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin, x[..., end:]], dim=-1)
