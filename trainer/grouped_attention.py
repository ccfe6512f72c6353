"""Grouped-query attention over a pack of samples, at a cost that follows each sample's own length."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from policy.sequences import PackLayout, take
from trainer.attention import PackState
from trainer.layers import ColumnLinear, Norm, RowLinear


class GroupedQueryAttention(nn.Module):
    """Megatron's own attention interleaves q, k and v in one weight. Here each is its Hugging Face matrix."""

    def __init__(self, config: Any, **unused: Any) -> None:
        super().__init__()
        self.head_dim, self.scale = config.kv_channels, config.softmax_scale
        q_width, kv_width = config.num_attention_heads * self.head_dim, config.num_query_groups * self.head_dim
        # In transformers, one option gives all four projections a bias.
        options = dict(config=config, init_method=config.init_method, bias=config.add_qkv_bias, skip_bias_add=False)
        self.q_proj = ColumnLinear(config.hidden_size, q_width, **options)
        self.k_proj = ColumnLinear(config.hidden_size, kv_width, **options)
        self.v_proj = ColumnLinear(config.hidden_size, kv_width, **options)
        self.o_proj = RowLinear(q_width, config.hidden_size, input_is_parallel=True, **options)
        norm = Norm if config.qk_layernorm else nn.Identity
        self.q_norm = norm(config=config, hidden_size=self.head_dim, eps=config.layernorm_epsilon)
        self.k_norm = norm(config=config, hidden_size=self.head_dim, eps=config.layernorm_epsilon)

    def forward(
        self, hidden: Tensor, *, rotary_pos_emb: Tensor, packed_seq_params: PackState, **unused: Any
    ) -> tuple[Tensor, None]:
        """`hidden` is `[tokens, 1, hidden]`, and `rotary_pos_emb` the cosines and sines, `[2, tokens, head_dim]`."""
        queries, keys, values = (
            linear(hidden)[0].squeeze(1).unflatten(1, (-1, self.head_dim))  # [tokens, heads, head_dim]
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = _rotate(self.q_norm(queries), rotary_pos_emb), _rotate(self.k_norm(keys), rotary_pos_emb)
        return self.o_proj(_attend(queries, keys, values, self.scale, packed_seq_params.layout)[:, None])


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, :, None]
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None, layout: PackLayout) -> Tensor:
    """Returns `[tokens, heads * head_dim]`. Padding comes last, so the causal mask hides it from every real token."""
    outputs = []
    for batch in layout.sequences:
        q, k, v = (take(x, batch.keys).transpose(1, 2) for x in (queries, keys, values))  # [samples, heads, keys, dim]
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        output = output.transpose(1, 2).reshape(batch.keys.numel(), -1)
        # A shared prefix's queries are asked again and dropped: a mask would be square, and rule out the fast kernels.
        if batch.keys.shape != batch.queries.shape:
            firsts = torch.arange(0, len(output), batch.keys.shape[1], device=output.device)
            output = output.index_select(0, (firsts[:, None] + (batch.seen - 1).clamp(min=0)).flatten())
        outputs.append(output)
    return torch.cat(outputs).index_select(0, layout.restore)
