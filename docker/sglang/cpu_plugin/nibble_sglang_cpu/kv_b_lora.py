"""LoRA on `kv_b_proj`. Absorbed MLA never calls that layer, so SGLang adds its LoRA with four Triton kernels.

The pool holds A as `[slots, rank, latent]`, and B as `[slots, heads * (key + value), rank]`.
"""

from collections.abc import Iterator
from typing import Any

from sglang.srt.lora import deepseek_mla_correction
from torch import Tensor

from nibble_sglang_cpu.patching import replace


def install() -> None:
    replace(deepseek_mla_correction, "step_a_q_fwd", _shrink_queries)
    replace(deepseek_mla_correction, "step_b_q_fwd", _add_to_queries)
    replace(deepseek_mla_correction, "step_a_v_fwd", _shrink_values)
    replace(deepseek_mla_correction, "step_b_v_fwd", _add_to_values)


def _shrink_queries(queries: Tensor, b: Tensor, batch: Any, head_width: int) -> Tensor:
    """From `[tokens, heads, key]` to `[tokens, heads, rank]`."""
    shrunk = queries.new_zeros(*queries.shape[:2], b.shape[2])
    key_b = b.unflatten(1, (-1, head_width))[:, :, : queries.shape[2]]
    for rows, slot, rank, _ in _adapters(batch):
        shrunk[rows, :, :rank] = (queries[rows].transpose(0, 1) @ key_b[slot, :, :, :rank]).transpose(0, 1)
    return shrunk


def _add_to_queries(shrunk: Tensor, a: Tensor, batch: Any, absorbed: Tensor) -> Tensor:
    for rows, slot, rank, scale in _adapters(batch):
        absorbed[rows] += scale * (shrunk[rows, :, :rank] @ a[slot, :rank])
    return absorbed


def _shrink_values(latents: Tensor, a: Tensor, batch: Any) -> Tensor:
    """From `[tokens, heads, latent]` to `[tokens, heads, rank]`."""
    shrunk = latents.new_zeros(*latents.shape[:2], a.shape[1])
    for rows, slot, rank, _ in _adapters(batch):
        shrunk[rows, :, :rank] = latents[rows] @ a[slot, :rank].T
    return shrunk


def _add_to_values(shrunk: Tensor, b: Tensor, batch: Any, values: Tensor, key_width: int, value_width: int) -> Tensor:
    value_b = b.unflatten(1, (-1, key_width + value_width))[:, :, key_width:]
    for rows, slot, rank, scale in _adapters(batch):
        values[rows] += scale * (shrunk[rows, :, :rank].transpose(0, 1) @ value_b[slot, :, :, :rank].mT).transpose(0, 1)
    return values


def _adapters(batch: Any) -> Iterator[tuple[Tensor, int, int, float]]:
    """For each adapter in the batch: its tokens, its slot in the pool, its rank and its scale."""
    slots = batch.weight_indices_cpu.repeat_interleave(batch.seg_lens_cpu)
    for slot in batch.weight_indices_cpu.unique().tolist():
        if rank := int(batch.lora_ranks_cpu[slot]):
            yield (slots == slot).nonzero()[:, 0], slot, rank, float(batch.scalings_cpu[slot])
