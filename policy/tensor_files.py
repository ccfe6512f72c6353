"""Stored safetensors, with errors that name the file."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nibble.core.errors import InputError
from nibble.core.files import flush_to_disk
from nibble.policy.cuts import Shape


def open_tensors(path: Path, framework: str = "pt", backend: str = "mmap") -> Any:
    if not path.is_file():
        raise InputError(f"{path} is missing: copy or download it again. nibble reads weights only from safetensors")
    try:
        return safe_open(path, framework, backend=backend)
    except (OSError, SafetensorError) as error:
        if isinstance(error, SafetensorError) and _is_lfs_pointer(path):
            raise InputError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` there") from None
        raise InputError(f"{path} is not a whole safetensors file ({error}): copy or download it again") from None


class LazyTensors(Mapping[str, Any]):
    """Each tensor is made when it is asked for, and nothing is kept."""

    def __init__(self, names: Iterable[str], make: Callable[[str], Any]) -> None:
        self._names, self._make = dict.fromkeys(names), make

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def tensor_file(path: Path, mapped: bool = False) -> LazyTensors:
    """Of a `mapped` tensor only the parts that are used are read, but they count as memory while the file is open."""
    file = open_tensors(path, backend="mmap" if mapped else "pread")
    return LazyTensors(file.keys(), file.get_tensor)


def write_tensors(path: Path, tensors: dict[str, Any]) -> None:
    """The file appears whole or not at all."""
    from safetensors.torch import save_file

    partial = path.with_suffix(".partial")
    partial.touch()
    mode = partial.stat().st_mode  # safetensors ignores the umask, and no other user could read its file.
    save_file(tensors, partial, {"format": "pt"})
    partial.chmod(mode)
    flush_to_disk(partial)
    partial.replace(path)


def stream_tensors(path: Path, shapes: Mapping[str, Shape], dtype: Any, tensors: Iterable[tuple[str, Any]]) -> str:
    """Write safetensors as they come, in the order of `shapes`. The library would need them all at once.

    Returns the file's SHA-256, which a second thread computes during the writes.
    """
    digest = hashlib.sha256(header := tensors_header(shapes, dtype))
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        file.write(header)
        for (name, shape), (given, tensor) in zip(shapes.items(), tensors, strict=True):
            assert (given, tensor.shape, tensor.dtype) == (name, shape, dtype)
            hashing = hasher.submit(digest.update, data := bytes_of(tensor))
            file.write(data)
            hashing.result()  # Or tensors would pile up behind a slow hash.
    return digest.hexdigest()


def tensors_header(shapes: Mapping[str, Shape], dtype: Any) -> bytes:
    """What safetensors puts before the tensors' bytes."""
    import torch

    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    kind, end = {torch.bfloat16: "BF16", torch.float32: "F32"}[dtype], 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Any) -> memoryview:
    import torch

    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data


def _is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")
