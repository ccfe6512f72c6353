"""An SGLang plugin that reads an adapter back from the buffers that the kernels are given.

SGLang's interpreter finds it when this folder is on PYTHONPATH, so it imports nothing of nibble's. At the first pass
that uses an adapter, each rank writes a receipt, if the adapter's folder has a `receipts` folder to take it.
"""

import json
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}

Place = tuple[int, int]
"""A rank's number among the ranks that divide an axis, and how many they are."""
Projection = tuple[str, Tensor, Tensor, list[Place]]
"""Its Hugging Face name, this rank's parts of A and B, and a place for each of their axes."""


def install() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.lora.lora_manager.LoRAManager.prepare_lora_batch", _after_batch, HookType.AFTER)


def _after_batch(result: None, manager: Any, forward_batch: Any) -> None:
    for uid in {*forward_batch.lora_ids} - {None}:
        if hasattr(adapter := manager.loras[uid], "nibble_has_read_it"):
            continue
        adapter.nibble_has_read_it = True
        if (folder := Path(manager.lora_refs[uid].lora_path, "receipts")).is_dir():
            try:  # Nothing here may end the server, which can have other users.
                receipt = _receipt(manager, manager.memory_pool.get_buffer_id(uid))
            except Exception:
                receipt = {"failure": traceback.format_exc()}
            with suppress(OSError):  # nibble stops for want of it.
                (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(receipt))


def _receipt(manager: Any, slot: int) -> dict[str, Any]:
    from sglang.srt.lora.layers import FusedMoEWithLoRA

    batch, pool = manager.lora_backend.batch_info, manager.memory_pool
    rank, factors = int(batch.lora_ranks[slot]), {}
    spacing = pool.max_lora_rank if pool.max_rank_spaced_layout else rank
    for name, module in (item for layer in manager.lora_modules for item in layer.items()):
        is_routed = isinstance(module, FusedMoEWithLoRA)
        projections = _routed(name, module, slot, rank) if is_routed else _dense(name, module, slot, rank, spacing)
        if manager.base_hf_config.model_type == "qwen3_next" and ".in_proj_" in name:
            projections = _joined(name, list(projections))
        for projection, a, b, places in projections:
            for letter, part in (("A", a), ("B", b)):
                digest = xxhash.xxh3_128_hexdigest(part.contiguous().view(torch.uint8).cpu().numpy())
                factors[f"{projection}.lora_{letter}.weight"] = part.shape, places, digest
    return {
        "ranks": torch.distributed.get_world_size(),
        "dtype": str(pool.dtype).removeprefix("torch."),
        "scale": float(batch.scalings[slot]),
        "factors": factors,
    }


def _dense(name: str, module: Any, slot: int, rank: int, spacing: int) -> Iterator[Projection]:
    """The places are the base layer's, and owe nothing to how SGLang has cut the adapter."""
    from sglang.srt.distributed.utils import get_group_rank_size

    parent, _, leaf = name.rpartition(".")
    for index, projection in enumerate(_FUSED.get(leaf, (leaf,))):
        group = "kv_tp_group" if leaf == "qkv_proj" and index else "tp_group"
        place = get_group_rank_size(getattr(module.base_layer, group, None))  # A replicated layer has no group.
        a = module.lora_a[slot, index * spacing :][:rank]
        b = module.lora_b[slot, module.lora_offsets[index] : module.lora_offsets[index + 1], :rank]
        yield f"{parent}.{projection}", a, b, [place, place]


def _joined(name: str, slices: list[Projection]) -> Iterator[Projection]:
    """Of a layer that is one projection in the checkpoint, though SGLang gives each slice its own copy of A."""
    _, a, b, places = zip(*slices, strict=True)
    yield name, a[0] if all(map(a[0].equal, a)) else torch.cat(a), torch.cat(b), places[0]


def _routed(name: str, module: Any, slot: int, rank: int) -> Iterator[Projection]:
    layer = module.base_layer
    places = [(layer.moe_ep_rank, layer.moe_ep_size), *2 * [(layer.moe_tp_rank, layer.moe_tp_size)]]
    a = [*module.gate_up_lora_a_weights[slot].chunk(2, dim=1), module.down_lora_a_weights[slot]]
    both = module.gate_up_lora_b_weights[slot]
    halves = (both[:, ::2], both[:, 1::2]) if module._uses_interleaved_gate_up else both.chunk(2, dim=1)
    b = [*halves, module.down_lora_b_weights[slot]]
    for index, projection in enumerate(("gate_proj", "up_proj", "down_proj")):
        yield f"{name}.{projection}", a[index][:, :rank], b[index][..., :rank], places
