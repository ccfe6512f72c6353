"""Writing a checkpoint folder from a base, a layer at a time."""

import functools
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor

from nibble.core.allocator import release_freed_memory
from nibble.core.errors import InputError
from nibble.core.files import write_json
from nibble.core.progress import with_progress
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.source import INDEX
from nibble.policy.names import layer_of
from nibble.policy.quant.quantization_config import MODELOPT_FILE, Scheme, modelopt_file
from nibble.policy.tensor_files import open_tensors, tensor_file, write_tensors

Convert = Callable[[str], Iterable[tuple[str, Tensor]]]
"""From a logical name to the tensors that store it."""


def write_base(base: Base, draft: Path, convert: Convert, scheme: Scheme, activity: str, **config: object) -> None:
    """A shard for each layer, one on either side, and then any tower. Shards that the draft already has are kept."""
    groups: dict[int, list[str]] = {}
    for name in base.shapes:
        outer = -1 if "embed_tokens" in name else base.config.num_hidden_layers
        groups.setdefault(outer if (layer := layer_of(name)) is None else layer, []).append(name)
    source, tower = base.source, base.source.tower()
    if scheme != source.scheme and (scaled := [name for name in tower if ".weight_scale" in name]):
        raise InputError(
            f"{base.name} has a quantized tower ({min(scaled)}), which a copy in another format cannot keep: "
            "name a checkpoint whose tower is in floats"
        )
    contents = [functools.partial(_converted, names, convert) for names in groups.values()]
    contents += [functools.partial(_copied, tower, path) for path in sorted(set(tower.values()))]
    shards = [draft / f"model-{index + 1:05d}-of-{len(contents):05d}.safetensors" for index in range(len(contents))]

    shard_of: dict[str, str] = {}
    for shard, content in with_progress(list(zip(shards, contents, strict=True)), activity):
        if not shard.exists():
            write_tensors(shard, content())
        with open_tensors(shard, "numpy") as file:
            shard_of |= dict.fromkeys(file.keys(), shard.name)
    for leftover in draft.glob(".tmp*"):  # safetensors' own, if it was killed.
        leftover.unlink()
    total = sum(shard.stat().st_size for shard in shards)
    write_json(draft / INDEX, {"metadata": {"total_size": total}, "weight_map": shard_of})

    described = source.config_file({"tie_word_embeddings": base.config.tie_word_embeddings} | config)
    write_json(
        draft / "config.json", described | ({"quantization_config": scheme.described} if scheme.described else {})
    )
    if scheme.kind == "modelopt":
        write_json(draft / MODELOPT_FILE, modelopt_file(scheme.described))
    for path in source.companions():
        shutil.copyfile(path, draft / path.name)


def _converted(names: list[str], convert: Convert) -> dict[str, Tensor]:
    return {key: _to_keep(tensor) for name in names for key, tensor in convert(name)}


def _copied(files: dict[str, Path], path: Path) -> dict[str, Tensor]:
    tensors = tensor_file(path)
    return {name: tensors[name] for name in files if files[name] == path}


def _to_keep(tensor: Tensor) -> Tensor:
    """Between the tensors that are kept, freed temporaries would stay resident: up to a layer's worth of them."""
    if tensor.nbytes >= 1 << 18:
        release_freed_memory()
    return tensor.cpu().contiguous()
