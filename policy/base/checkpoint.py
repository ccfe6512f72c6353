"""Reading a checkpoint under logical names, a matrix at a time. 4-bit bytes are taken as they are."""

import functools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.policy.base.held import can_stay_packed
from nibble.policy.base.places import find_place
from nibble.policy.base.prefixes import language_name
from nibble.policy.base.source import Source
from nibble.policy.base.stored import StoredTensors
from nibble.policy.cuts import Cut, Shape, shape_of, whole
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.models.skeleton import anatomy_of, empty_model, make_config
from nibble.policy.names import PROJECTIONS, is_routed, is_stack, layer_of
from nibble.policy.quant.encodings import PLAIN, Parts
from nibble.policy.quant.stacks import DenseStack, Stack
from nibble.policy.tensor_files import open_tensors

_TYPE_BYTES = {"F32": 4, "I32": 4, "I64": 8, "BF16": 2, "F16": 2}

log = logging.getLogger("nibble")


class Base:
    """A checkpoint whose headers have been checked against its config."""

    def __init__(self, source: Source) -> None:
        self.source, self.name = source, source.name
        self.config: Any = make_config(source.config, source.name)
        self._tensors = StoredTensors(source)
        # transformers too prefers a stored head to a tied one.
        if any(map(self._tensors.has, source.aliases("lm_head.weight"))):
            self.config.tie_word_embeddings = False
        self.anatomy = anatomy_of(empty_model(self.config))
        self.shapes = self.anatomy.shapes
        self._places = {name: find_place(source, self._tensors, name, shape) for name, shape in self.shapes.items()}
        self._tensors.check((one for place in self._places.values() for one in place.stored), self._is_spare)
        forms = {name: place.encoding.form for name, place in self._places.items() if can_stay_packed(name)}
        self.formats = {name: form for name, form in forms.items() if form}
        """By logical name, the format of each tensor that stays in 4 bits once loaded."""

    def matrices(self) -> dict[str, Shape]:
        """The shape of each module that is a matrix, or a stack of them."""
        found = {name: shape for name, shape in self.shapes.items() if len(shape) == 2 + is_routed(name)}
        return {name.removesuffix(".weight"): shape for name, shape in found.items() if name.endswith(".weight")}

    def read(self, name: str, expert: int | None = None, cut: Cut | None = None) -> Tensor:
        """A tensor or one expert of a stack, or a `cut` of either. It has its stored type, or fp32 if quantized."""
        return self._read(name, expert, cut, open_tensors)

    def read_experts(
        self, module: str, share: Mapping[str, Cut] | None = None, dtype: torch.dtype = torch.float32
    ) -> RoutedExperts:
        """`model.layers.N.mlp.experts`, or a rank's `share` of it. `dtype` is for experts that are not in 4 bits."""
        names = {projection: f"{module}.{projection}.weight" for projection in PROJECTIONS}
        cuts = share or {name: whole(shape) for name, shape in self.shapes.items() if name.startswith(module)}
        stacks = {key: self._read_stack(name, cuts[name], dtype) for key, name in names.items()}
        biased = {key: name for key in PROJECTIONS if (name := f"{module}.{key}.bias") in self.shapes}
        if cuts[names["down_proj"]][2].start:  # The ranks' outputs are summed, so only the first adds it.
            biased.pop("down_proj", None)
        biases = {key: self.read(name, cut=cuts[name]).to(dtype) for key, name in biased.items()}
        gate = self.source.family.gate
        return RoutedExperts(stacks, biases, gate and functools.partial(gate, self.config))

    def read_packed(self, name: str, cut: Cut) -> Stack:
        """A part of one of the `formats`, in its stored bytes. A dense matrix is a stack of one."""
        place, shape, window = self._places[name], self.shapes[name][-2:], cut[-2:]
        mapping, is_cut = functools.cache(open_tensors), window != whole(shape)

        def select(expert: int, parts: Parts) -> Parts:
            if place.is_fused:
                parts = {suffix: place.own_part(part[expert]) for suffix, part in parts.items()}
            return place.encoding.cut(parts, shape, window) if is_cut else parts

        def read(expert: int) -> Parts:
            own = functools.partial(select, expert) if is_cut or place.is_fused else None
            return self._tensors.read(place.of(expert), own, mapping)

        each = [read(expert) for expert in (range(cut[0].start, cut[0].stop) if is_stack(name) else [0])]
        stacked = {suffix: torch.stack([parts[suffix] for parts in each]) for suffix in each[0]}
        return place.encoding.pack(stacked, shape_of(window))

    def dtype_of(self, name: str, usual: torch.dtype) -> torch.dtype:
        return torch.float32 if name in self.anatomy.in_fp32 else usual

    def is_quantized(self, name: str) -> bool:
        return self._places[name].encoding is not PLAIN

    def stored_type(self, name: str) -> str | None:
        """safetensors' name for that of an unquantized tensor."""
        return self._tensors.type_of(self._places[name].of(0).name)

    def packed_bytes(self, name: str) -> int:
        """Those that one of the `formats` takes once loaded."""
        place, (*experts, n_out, n_in) = self._places[name], self.shapes[name]
        return math.prod(experts) * sum(
            math.prod(shape) * _TYPE_BYTES.get(self._tensors.type_of(place.of(0).name + suffix) or "", 1)
            for suffix, (shape, _) in place.encoding.headers((n_out, n_in)).items()
            if suffix != "_shape"
        )

    def stored_tensors(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """The tensors in the files that make up `name`. An up projection that is fused comes with its gate."""
        place = self._places[name]
        for stored in () if place.is_fused and ".up_proj." in name else place.stored:
            yield from self._tensors.copy(stored)

    def _read_stack(self, name: str, cut: Cut, dtype: torch.dtype) -> Stack:
        if name in self.formats:
            return self.read_packed(name, cut)
        if self.source.scheme.four_bit_format:
            log.warning(f"{self.name} does not store {name} in 4 bits, so it is held unquantized")
        weights, mapping = torch.empty(shape_of(cut), dtype=dtype), functools.cache(open_tensors)
        for weight, expert in zip(weights, range(cut[0].start, cut[0].stop), strict=True):
            weight.copy_(self._read(name, expert, cut[1:], mapping))
        return DenseStack(weights)

    def _read(self, name: str, expert: int | None, cut: Cut | None, mapping: Callable[[Path], Any]) -> Tensor:
        place = self._places[name]
        stored = place.of(expert)
        if not place.is_fused and cut in (None, whole(stored.shape)):
            return stored.encoding.decode(self._tensors.read(stored), stored.shape)

        is_biases = place.is_fused and not is_stack(name)  # All experts' are read at once.

        def narrow(tensor: Tensor) -> Tensor:
            return (tensor[:, place.rows] if is_biases else place.own_part(tensor))[cut or ()]

        def pick(parts: Parts) -> Parts:
            return {key: part[expert] for key, part in parts.items()} if place.is_fused and not is_biases else parts

        if stored.encoding is PLAIN:
            return self._tensors.read(stored, lambda parts: {"": narrow(pick(parts)[""])}, mapping)[""]
        decoded = stored.encoding.decode(self._tensors.read(stored, pick, mapping), stored.shape[-2:])
        return narrow(decoded).clone(memory_format=torch.contiguous_format)

    def _is_spare(self, stored_name: str) -> bool:
        """Gemma 4 stores keys' and values' weights even for the last layers, which use those of earlier ones."""
        name, sharing = language_name(stored_name), getattr(self.config, "num_kv_shared_layers", 0)
        is_sharing = (layer_of(name) or 0) >= self.config.num_hidden_layers - sharing
        return is_sharing and bool(re.search(r"\.self_attn\.[kv]_(proj|norm)\.", name))
