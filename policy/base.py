"""Reading a checkpoint under logical names, a matrix at a time. 4-bit bytes are taken as they are."""

import copy
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from policy.cuts import Cut, Shape, shape_of, whole
from policy.encodings import FLOATS, PLAIN, Headers, Parts, Plain, encoding_of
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

    def read(self, name: str, expert: int | None = None, cut: Cut | None = None) -> Tensor:
        """A tensor or one expert of a stack, or a `cut` of either. It has its stored type, or fp32 if quantized."""
        is_fused = len(self._stored[name][0].shape) == 3
        stored = self._stored[name][0 if is_fused else expert or 0]
        if not is_fused and cut in (None, whole(stored.shape)):
            return stored.encoding.decode(self._read_parts(stored), stored.shape)

        def narrow(tensor: Tensor) -> Tensor:
            if is_fused and not name.endswith("down_proj.weight"):
                tensor = tensor.chunk(2)[name.endswith("up_proj.weight")]
            return tensor[cut or ()]

        def pick(parts: Parts) -> Parts:
            return {suffix: part[expert] for suffix, part in parts.items()} if is_fused else parts

        if stored.encoding is PLAIN:
            return self._read_parts(stored, lambda parts: {"": narrow(pick(parts)[""])})[""]
        return narrow(stored.encoding.decode(self._read_parts(stored, pick), stored.shape[-2:])).clone()

    def read_experts(
        self, module: str, share: Mapping[str, Cut] | None = None, dtype: torch.dtype = torch.float32
    ) -> RoutedExperts:
        """`model.layers.N.mlp.experts`, or a rank's `share` of it. `dtype` is for experts that are not in 4 bits."""
        names = {projection: f"{module}.{projection}.weight" for projection in PROJECTIONS}
        cuts = share or {name: whole(self.shapes[name]) for name in names.values()}
        return RoutedExperts({key: self._read_stack(name, cuts[name], dtype) for key, name in names.items()})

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

    def _read_stack(self, name: str, cut: Cut, dtype: torch.dtype) -> Stack:
        experts, shape = range(cut[0].start, cut[0].stop), self.shapes[name][1:]
        if self.is_packed(name):
            select = None if cut[1:] == whole(shape) else lambda parts: self._quantized.cut(parts, shape, cut[1:])
            mapping = functools.cache(open_tensors)
            each = [self._read_parts(self._stored[name][expert], select, mapping) for expert in experts]
            parts = {suffix: torch.stack([parts[suffix] for parts in each]) for suffix in each[0]}
            return self._quantized.pack(parts, shape_of(cut[1:]))
        if self.source.scheme.four_bit_format:
            log.warning(f"{self.name} stores {name} unquantized, and it stays so")
        weights = torch.empty(shape_of(cut), dtype=dtype)
        for weight, expert in zip(weights, experts, strict=True):
            weight.copy_(self.read(name, expert, cut[1:]))
        return DenseStack(weights)

    def _read_parts(
        self,
        stored: _Stored,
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
