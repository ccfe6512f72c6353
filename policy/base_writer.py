"""Writing a checkpoint folder from a base, a layer at a time."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor

from policy.allocator import release_freed_memory
from policy.base import Base
from policy.files import open_tensors, write_json, write_tensors
from policy.names import layer_of
from policy.progress import with_progress
from policy.quantization_config import MODELOPT_FILE, Scheme, modelopt_file
from policy.source import INDEX

Convert = Callable[[str], Iterable[tuple[str, Tensor]]]
"""From a logical name to the tensors that store it."""


def write_base(base: Base, draft: Path, convert: Convert, scheme: Scheme, activity: str, **config: object) -> None:
    """A shard for each layer, and one on either side. Shards that the draft already has are kept."""
    groups: dict[int, list[str]] = {}
    for name in base.shapes:
        outer = -1 if "embed_tokens" in name else base.config.num_hidden_layers
        groups.setdefault(outer if (layer := layer_of(name)) is None else layer, []).append(name)
    shards = [draft / f"model-{number:05d}-of-{len(groups):05d}.safetensors" for number in range(1, len(groups) + 1)]

    shard_of: dict[str, str] = {}
    for shard, names in with_progress(list(zip(shards, groups.values(), strict=True)), activity):
        if not shard.exists():
            write_tensors(shard, {key: _to_keep(tensor) for name in names for key, tensor in convert(name)})
        with open_tensors(shard, "numpy") as file:
            shard_of |= dict.fromkeys(file.keys(), shard.name)
    for leftover in draft.glob(".tmp*"):  # safetensors' own, if it was killed.
        leftover.unlink()
    total = sum(shard.stat().st_size for shard in shards)
    write_json(draft / INDEX, {"metadata": {"total_size": total}, "weight_map": shard_of})

    source = base.source
    described = source.architecture.serving_keys | source.config | config
    described["tie_word_embeddings"] = base.config.tie_word_embeddings
    write_json(
        draft / "config.json", described | ({"quantization_config": scheme.described} if scheme.described else {})
    )
    if scheme.kind == "modelopt":
        write_json(draft / MODELOPT_FILE, modelopt_file(scheme.described))
    for path in source.companions():
        shutil.copyfile(path, draft / path.name)


def _to_keep(tensor: Tensor) -> Tensor:
    """Between the tensors that are kept, freed temporaries would stay resident: up to a layer's worth of them."""
    if tensor.nbytes >= 1 << 18:
        release_freed_memory()
    return tensor.cpu().contiguous()
