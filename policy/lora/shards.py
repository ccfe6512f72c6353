"""An adapter on its way to an engine: each layer is a shard, in safetensors' format.

The library would copy every tensor twice to write a shard, and once more to read it.
"""

import json
import warnings
from collections.abc import Buffer, Callable, Iterable, Mapping

import torch
import xxhash
from torch import Tensor

from nibble.policy.tensor_files import bytes_of, tensors_header


def parts_of_shard(layer: Mapping[str, Tensor]) -> list[Buffer]:
    """The factors have one dtype. On a CPU, the parts are views of them."""
    shapes = {name: tuple(factor.shape) for name, factor in layer.items()}
    return [tensors_header(shapes, next(iter(layer.values())).dtype), *map(bytes_of, layer.values())]


def as_shard(layer: Mapping[str, Tensor]) -> bytes:
    return b"".join(parts_of_shard(layer))


def factors_of(shard: Buffer) -> dict[str, Tensor]:
    """Views of the shard, which must not be written to."""
    view = memoryview(shard)
    start = 8 + int.from_bytes(view[:8], "little")
    with warnings.catch_warnings(action="ignore"):
        stored = torch.frombuffer(view[start:], dtype=torch.uint8)
    dtypes = {"BF16": torch.bfloat16, "F32": torch.float32}
    return {
        name: stored[slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]]).view(entry["shape"])
        for name, entry in json.loads(bytes(view[8:start])).items()
        if name != "__metadata__"
    }


def checksum_of[Part: Buffer](parts: Iterable[Part], send: Callable[[Part], object] = id) -> str:
    """Of shards, whole or in parts. It guards against faults and not against forgery, so a fast hash will do."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
        send(part)
    return digest.hexdigest()
