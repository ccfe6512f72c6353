"""Megatron's absorbed MLA, with LoRA and our sparse core."""

from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.experimental_attention_variant.absorbed_mla import AbsorbedMLASelfAttention
from torch import Tensor, nn

from policy.sequences import PackLayout
from policy.sparse_attention import Selection, attend, select_keys
from trainer.batching import Pack
from trainer.layers import ReplicatedLinear
from trainer.routing import Replay


@dataclass(kw_only=True)
class PackState(PackedSeqParams):
    """Megatron hands this to every layer's core and router, so it also carries shared selections, and routes."""

    layout: PackLayout
    replay: Replay | None
    selections: dict[int, Selection] = field(default_factory=dict)

    @staticmethod
    def of(pack: Pack, replay: Replay | None) -> "PackState":
        """To Megatron the pack is one sequence. Only `layout` knows its samples."""
        tokens, bounds = len(pack.ids), pack.ids.new_tensor([0, len(pack.ids)], dtype=torch.int32)
        sizes: dict[str, Any] = dict(
            cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=tokens, max_seqlen_kv=tokens
        )
        return PackState(qkv_format="thd", **sizes, layout=PackLayout.of(pack.lengths, pack.parents), replay=replay)


class _TokenAngles(nn.Module):
    """Megatron's rotary table, with a row for each token of the pack: a span may begin at any position."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.table = table

    def get_rotary_seq_len(self, context: Any, block: Any, hidden: Tensor, config: Any, pack: PackState) -> PackLayout:
        """Megatron passes this on to `forward`."""
        return pack.layout

    def forward(self, layout: PackLayout, packed_seq: bool) -> Tensor:
        return self.table(layout.longest, packed_seq=packed_seq)[layout.positions]


class LatentAttention(AbsorbedMLASelfAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rotary_pos_emb: nn.Module = _TokenAngles(self.rotary_pos_emb)
        # Megatron's column-parallel ones give the right loss under sequence parallelism, and wrong gradients.
        for name in ("linear_q_down_proj", "linear_kv_down_proj"):
            stock = getattr(self, name)
            setattr(self, name, ReplicatedLinear(stock.input_size, stock.output_size, self.config.params_dtype))

    def _get_kv_up_weights(self) -> tuple[Tensor, Tensor]:
        # Absorbed MLA reads this linear's weight and never calls it, which would skip its LoRA.
        weight = self.linear_kv_up_proj.weight
        for lora in self.linear_kv_up_proj.loras:
            weight = weight + lora.delta(weight.dtype)
        per_head = weight.unflatten(0, (self.num_attention_heads_per_partition, -1))
        return per_head.split([self.config.qk_head_dim, self.config.v_head_dim], dim=1)


class SparseCore(nn.Module):
    def __init__(
        self, config: Any, layer_number: int, softmax_scale: float, indexer_types: list[str], **unused: Any
    ) -> None:
        super().__init__()
        self.scale, self.value_dim, self.top_k = softmax_scale, config.kv_lora_rank, config.dsa_indexer_topk
        layer = layer_number - 1
        self.indexing_layer = max(i for i in range(layer + 1) if indexer_types[i] == "full")
        self.indexer = Indexer(config) if self.indexing_layer == layer else None

    def forward(
        self, queries: Tensor, keys: Tensor, *, x: Tensor, qr: Tensor, packed_seq_params: PackState, **unused: Any
    ) -> Tensor:
        pack = packed_seq_params
        selection = None
        if pack.layout.longest > self.top_k:
            if self.indexer is not None and self.indexing_layer not in pack.selections:  # A recompute finds it there.
                hidden, query_latent = (gather_from_sequence_parallel_region(t.detach()) for t in (x[:, 0], qr))
                pack.selections[self.indexing_layer] = self.indexer(hidden, query_latent, pack.layout)
            selection = pack.selections[self.indexing_layer]
        return attend(queries, keys[:, 0], self.value_dim, self.scale, pack.layout, selection)


class Indexer(nn.Module):
    """DSA's small attention, which only ranks keys. Constant factors are left out, as they keep the order."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        heads, dim, dtype = config.dsa_indexer_n_heads, config.dsa_indexer_head_dim, config.params_dtype
        self.wq_b = nn.Linear(config.q_lora_rank, heads * dim, bias=False, dtype=dtype)
        self.wk = nn.Linear(config.hidden_size, dim, bias=False, dtype=dtype)
        self.k_norm = nn.LayerNorm(dim, eps=1e-6, dtype=dtype)
        self.weights_proj = nn.Linear(config.hidden_size, heads, bias=False)
        self.rope_dim, self.rope_base, self.top_k = (
            config.qk_pos_emb_head_dim,
            config.rotary_base,
            config.dsa_indexer_topk,
        )

    @torch.no_grad()
    def forward(self, hidden: Tensor, query_latent: Tensor, layout: PackLayout) -> Selection:
        keys = self.k_norm(self.wk(hidden))  # [tokens, dim]
        queries = self.wq_b(query_latent).unflatten(1, (-1, keys.shape[1]))  # [tokens, heads, dim]
        exponents = torch.arange(0, self.rope_dim, 2, device=hidden.device) / self.rope_dim
        angles = layout.positions[:, None] * (1.0 / self.rope_base**exponents)
        queries, keys = self._rotate(queries, angles[:, None]), self._rotate(keys, angles)
        return select_keys(queries, keys, self.weights_proj(hidden.float()), layout, self.top_k)

    def _rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        even, odd, rest = x[..., 0 : self.rope_dim : 2], x[..., 1 : self.rope_dim : 2], x[..., self.rope_dim :]
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([even * cos - odd * sin, odd * cos + even * sin, rest.float()], dim=-1)
