"""Reading a checkpoint under logical names, a matrix at a time. 4-bit bytes are taken as they are."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from policy.encodings import FLOATS, PLAIN, Headers, Plain, Shape, encoding_of
from policy.errors import InputError
from policy.experts import RoutedExperts
from policy.files import open_tensors
from policy.names import PROJECTIONS, fused_name
from policy.skeleton import empty_model, logical_shapes, make_config, names_kept_in_fp32
from policy.source import Source
from policy.stacks import DenseStack, Stack

# Neither activations nor the KV cache are quantized here, and the rotary frequencies are computed.
_UNUSED = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".rotary_emb.inv_freq")
_MEND = "use a whole checkpoint that matches its config.json"

log = logging.getLogger("nibble")


@dataclass(frozen=True)
class _Stored:
    """A tensor in the files: a vector, a matrix, or all of a layer's experts fused."""

    name: str
    shape: Shape
    encoding: Plain


class Base:
    """A checkpoint whose headers have been checked against its config."""

    def __init__(self, source: Source) -> None:
        self.source, self.name = source, source.name
        self.config: Any = make_config(copy.deepcopy(source.config), source.name)
        if "lm_head.weight" in source.tensor_names:  # transformers too prefers a stored head to a tied one.
            self.config.tie_word_embeddings = False
        skeleton = empty_model(self.config)
        self.shapes, self._in_fp32 = logical_shapes(skeleton), names_kept_in_fp32(skeleton)
        # Read without mapping, or every page that was touched would count towards this process.
        self._paths = {open_tensors(path, backend="pread"): path for path in source.files}
        self._files = {name: file for file in self._paths for name in file.keys() if name in source.tensor_names}
        self._quantized = encoding_of(source.scheme)
        self._stored = {name: self._find(name, shape) for name, shape in self.shapes.items()}
        self._check_headers()

    def matrices(self) -> dict[str, Shape]:
        """The shape of each module that is a matrix, or a stack of them."""
        return {name.removesuffix(".weight"): shape for name, shape in self.shapes.items() if len(shape) > 1}

    def read(self, name: str, expert: int | None = None) -> Tensor:
        """A tensor, or one expert of a stack: in its stored type, or in fp32 if it is stored quantized."""
        stored = self._stored[name][0]
        if expert is not None and len(stored.shape) == 3:
            matrix = stored.encoding.decode(self._read_parts(stored, expert), stored.shape[1:])
            return matrix if name.endswith("down_proj.weight") else matrix.chunk(2)[name.endswith("up_proj.weight")]
        stored = self._stored[name][expert or 0]
        return stored.encoding.decode(self._read_parts(stored), stored.shape)

    def read_experts(
        self, module: str, experts: Sequence[int] | None = None, dtype: torch.dtype = torch.float32
    ) -> RoutedExperts:
        """Some or all of the experts of `model.layers.N.mlp.experts`. `dtype` is for those that are not in 4 bits."""
        return RoutedExperts(
            {name: self._read_stack(f"{module}.{name}.weight", experts, dtype) for name in PROJECTIONS}
        )

    def dtype_of(self, name: str, usual: torch.dtype) -> torch.dtype:
        return torch.float32 if name in self._in_fp32 else usual

    def is_quantized(self, name: str) -> bool:
        return self._stored[name][0].encoding is not PLAIN

    def is_packed(self, name: str) -> bool:
        """Whether it stays in 4 bits once loaded."""
        return len(self.shapes[name]) == 3 and self.is_quantized(name) and bool(self.source.scheme.four_bit_format)

    def packed_bytes(self, name: str) -> int:
        stored = self._stored[name]
        headers = stored[0].encoding.headers(stored[0].shape).values()
        return len(stored) * sum(math.prod(shape) * (4 if "F32" in types else 1) for shape, types in headers)

    def stored_tensors(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """The tensors in the files that make up `name`, with the activation scales that a server reads."""
        for stored in self._stored[name]:
            yield from ((stored.name + suffix, part) for suffix, part in self._read_parts(stored).items())
            for extra in (stored.name.removesuffix(".weight") + ending for ending in _UNUSED):
                if extra in self._files:
                    yield extra, self._files[extra].get_tensor(extra)

    def _read_stack(self, name: str, experts: Sequence[int] | None, dtype: torch.dtype) -> Stack:
        count, *matrix = self.shapes[name]
        experts = range(count) if experts is None else experts
        if self.is_packed(name):
            each = [self._read_parts(self._stored[name][expert]) for expert in experts]
            parts = {suffix: torch.stack([parts[suffix] for parts in each]) for suffix in each[0]}
            return self._quantized.pack(parts, tuple(matrix))
        if self.source.scheme.four_bit_format:
            log.warning(f"{self.name} stores {name} unquantized, and it stays so")
        weights = torch.empty(len(experts), *matrix, dtype=dtype)
        for weight, expert in zip(weights, experts, strict=True):
            weight.copy_(self.read(name, expert))
        return DenseStack(weights)

    def _read_parts(self, stored: _Stored, expert: int | None = None) -> dict[str, Tensor]:
        parts = {}
        for suffix in stored.encoding.headers(stored.shape):
            file, name = self._files[stored.name + suffix], stored.name + suffix
            if expert is None:
                parts[suffix] = file.get_tensor(name)
            else:  # Only a mapped file gives a slice without reading the whole tensor.
                parts[suffix] = open_tensors(self._paths[file]).get_slice(name)[expert].clone()
        if not stored.encoding.is_sound(parts):
            flaw = "NaN or infinity" if stored.encoding is PLAIN else "a NaN or negative scale, or a NaN weight"
            raise InputError(f"{self.name}: {stored.name} holds {flaw}: use a sound copy of the base")
        return parts

    def _find(self, name: str, shape: Shape) -> list[_Stored]:
        """Where a logical tensor is stored, or else where it should be."""
        architecture = self.source.architecture
        if len(shape) < 3:
            return [self._describe(name if name in self._files else architecture.published(name), shape)]
        experts, n_out, n_in = shape
        fused = fused_name(name.removesuffix(".weight"))
        for candidate in (fused, architecture.published(fused)):
            if candidate in self._files and not (self.source.scheme.four_bit_format and self._has_codes(candidate)):
                return [self._describe(candidate, (experts, n_out * (1 + fused.endswith("gate_up_proj")), n_in))]
        found = [self._describe(architecture.expert_name(name, expert), (n_out, n_in)) for expert in range(experts)]
        encoding = next((one.encoding for one in found if one.encoding is not PLAIN), PLAIN)  # One for the stack.
        return [_Stored(one.name, one.shape, encoding) for one in found]

    def _describe(self, name: str, shape: Shape) -> _Stored:
        has_scales = any(suffix and name + suffix in self._files for suffix in self._quantized.headers(shape))
        return _Stored(
            name, shape, self._quantized if len(shape) > 1 and (has_scales or self._has_codes(name)) else PLAIN
        )

    def _has_codes(self, name: str) -> bool:
        return name in self._files and self._files[name].get_slice(name).get_dtype() not in FLOATS

    def _check_headers(self) -> None:
        expected: Headers = {}
        for stored in (stored for found in self._stored.values() for stored in found):
            if misfit := stored.encoding.misfit(stored.shape):
                raise InputError(f"{self.name}: {stored.name} is {list(stored.shape)}, and {misfit}: {_MEND}")
            expected |= {
                stored.name + suffix: header for suffix, header in stored.encoding.headers(stored.shape).items()
            }
        if missing := expected.keys() - self._files.keys():
            raise InputError(f"{self.name} lacks {len(missing)} tensors, such as {min(missing)}: {_MEND}")
        if extra := {name for name in self._files.keys() - expected.keys() if not name.endswith(_UNUSED)}:
            raise InputError(f"{self.name} has {len(extra)} unexpected tensors, such as {min(extra)}: {_MEND}")
        for name, (shape, types) in expected.items():
            header = self._files[name].get_slice(name)
            if (tuple(header.get_shape()) or (1,)) != (shape or (1,)) or header.get_dtype() not in types:
                found = f"{header.get_dtype()} {header.get_shape()}"
                raise InputError(f"{self.name}: {name} is {found}, not {types[0]} {list(shape)}: {_MEND}")
