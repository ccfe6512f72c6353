"""The tensors in a checkpoint's files: how each is encoded, and reading a part of one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.core.errors import InputError
from nibble.policy.base.source import Source
from nibble.policy.cuts import Shape
from nibble.policy.quant.encodings import FLOATS, PLAIN, Headers, Parts, Plain
from nibble.policy.quant.schemes import encodings_of
from nibble.policy.tensor_files import open_tensors

# Neither activations nor the KV cache are quantized here, and the rotary frequencies are computed.
_SERVERS_SCALES = (".input_scale", ".input_global_scale", ".activation_scale", ".k_scale", ".v_scale")
_UNUSED = (*_SERVERS_SCALES, ".rotary_emb.inv_freq")
_MEND = "use a whole checkpoint that matches its config.json"


@dataclass(frozen=True)
class Stored:
    """A tensor in the files, with its scales: a vector, a matrix, or all of a layer's experts fused."""

    name: str
    shape: Shape
    encoding: Plain

    @property
    def headers(self) -> Headers:
        return {self.name + suffix: header for suffix, header in self.encoding.headers(self.shape).items()}


class StoredTensors:
    def __init__(self, source: Source) -> None:
        self._name, self._encodings = source.name, encodings_of(source.scheme)
        # Read without mapping, or every page that was touched would count towards this process.
        self._paths = {open_tensors(path, backend="pread"): path for path in source.files}
        self._files = {name: file for file in self._paths for name in file.keys() if name in source.tensor_names}

    def has(self, name: str) -> bool:
        """As floats or as codes."""
        return any(name + suffix in self._files for suffix in ("", "_packed", "_blocks"))

    def type_of(self, name: str) -> str | None:
        return self._files[name].get_slice(name).get_dtype() if name in self._files else None

    def describe(self, name: str, shape: Shape) -> Stored:
        """The headers choose among the scheme's encodings. If none fits, the nearest says what is wrong."""
        options = [Stored(name, shape, encoding) for encoding in self._encodings] if len(shape) > 1 else []
        has_scales = any(key != name and key in self._files for option in options for key in option.headers)
        if not options or not (has_scales or self.type_of(name) not in (None, *FLOATS)):
            return Stored(name, shape, PLAIN)

        def faults(option: Stored) -> int:
            return sum(not self._fits(key, *header) for key, header in option.headers.items())

        return min(options, key=faults) if len(options) > 1 else options[0]

    def check(self, needed: Iterable[Stored], is_spare: Callable[[str], bool]) -> None:
        """That the files hold those, and nothing else that a model could read."""
        expected: Headers = {}
        for stored in needed:
            if misfit := stored.encoding.misfit(stored.shape):
                raise InputError(f"{self._name}: {stored.name} is {list(stored.shape)}, and {misfit}: {_MEND}")
            expected |= stored.headers
        if missing := expected.keys() - self._files.keys():
            raise InputError(f"{self._name} lacks {len(missing)} tensors, such as {min(missing)}: {_MEND}")
        others = self._files.keys() - expected.keys()
        if extra := {name for name in others if not (name.endswith(_UNUSED) or is_spare(name))}:
            raise InputError(f"{self._name} has {len(extra)} unexpected tensors, such as {min(extra)}: {_MEND}")
        for name, (shape, types) in expected.items():
            if not self._fits(name, shape, types):
                found = f"{self.type_of(name)} {self._files[name].get_slice(name).get_shape()}"
                raise InputError(f"{self._name}: {name} is {found}, not {types[0]} {list(shape)}: {_MEND}")

    def read(
        self,
        stored: Stored,
        select: Callable[[Parts], Parts] | None = None,
        mapping: Callable[[Path], Any] = open_tensors,
    ) -> Parts:
        """With `select`, the files are mapped for a moment, so that only what it picks is read."""
        files = {suffix: self._files[stored.name + suffix] for suffix in stored.encoding.headers(stored.shape)}
        if select:
            files = {suffix: mapping(self._paths[file]) for suffix, file in files.items()}
        parts = {suffix: file.get_tensor(stored.name + suffix) for suffix, file in files.items()}
        if select:
            parts = {
                suffix: part.clone(memory_format=torch.contiguous_format) for suffix, part in select(parts).items()
            }
        if not stored.encoding.is_sound(parts):
            flaw = "NaN or infinity" if stored.encoding is PLAIN else "a NaN or negative scale, or a NaN weight"
            raise InputError(f"{self._name}: {stored.name} holds {flaw}: use a sound copy of the base")
        return parts

    def copy(self, stored: Stored) -> Iterator[tuple[str, Tensor]]:
        """Under their stored names, and with the scales of activations that a server reads."""
        yield from ((stored.name + suffix, part) for suffix, part in self.read(stored).items())
        for extra in (stored.name.removesuffix(".weight") + ending for ending in _SERVERS_SCALES):
            if extra in self._files:
                yield extra, self._files[extra].get_tensor(extra)

    def _fits(self, name: str, shape: Shape, types: tuple[str, ...]) -> bool:
        if name not in self._files:
            return False
        header = self._files[name].get_slice(name)
        return (tuple(header.get_shape()) or (1,)) == (shape or (1,)) and header.get_dtype() in types
