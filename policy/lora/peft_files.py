"""Reading a LoRA adapter in PEFT's files, into nibble's names and shapes.

Routed experts come in three forms: fused by PEFT, a pair of factors for each expert, or stacked as for SGLang.
"""

from __future__ import annotations

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nibble.core.errors import InputError
from nibble.policy.cuts import Cut, Shape
from nibble.policy.lora.peft_config import CONFIG, PeftConfig
from nibble.policy.lora.peft_names import copy_of_base, is_beside_text, parse
from nibble.policy.models.family import Family
from nibble.policy.models.targets import EMBEDDING, any_target_of
from nibble.policy.names import factor_name
from nibble.policy.tensor_files import LazyTensors, open_tensors, tensor_file

if TYPE_CHECKING:
    from torch import Tensor

    from nibble.policy.base.checkpoint import Base

WEIGHTS, _PICKLED = "adapter_model.safetensors", "adapter_model.bin"


class PeftAdapter:
    """Names, and the order of fused rows, depend on the base's `family`. Without one, they are Qwen3-MoE's."""

    def __init__(self, folder: Path, family: Family | None = None) -> None:
        self.config, self._family = PeftConfig(folder), family
        is_pickled = (folder / _PICKLED).is_file() and not (folder / WEIGHTS).is_file()
        self._path = folder / (_PICKLED if is_pickled else WEIGHTS)
        self._shapes = self._read_shapes()
        self.beside_text = [key for key in self._shapes if is_beside_text(key)]
        keys = [key for key in self._shapes if not (is_beside_text(key) or copy_of_base(key))]
        if not keys:
            raise InputError(f"{self._path} holds no tensors for a language model: use another adapter")
        self.names = {key: name for key in keys if (name := parse(key, self.config, family))}
        if unknown := [key for key in keys if key not in self.names]:
            raise InputError(
                f"{self._path} holds {unknown[0]}, which nibble cannot apply: use an adapter that has only LoRA, on "
                "linears, embeddings and routed experts"
            )
        seen: dict[object, str] = {}
        for key, name in self.names.items():
            for module in name.modules:
                if (first := seen.setdefault((module, name.letter, name.expert), key)) != key:
                    raise InputError(f"{self._path} holds {first} and {key}, which are one factor: save it again")

    def settings(self) -> dict[str, Any]:
        """The `model.lora` keys."""
        is_shared = any(len(shape := self._shapes[key]) == 3 and shape[0] == 1 for key in self.names)
        return {
            "rank": self.config.options["r"],
            "alpha": self.config.options["lora_alpha"],
            "targets": {any_target_of(name.modules[0]) for name in self.names.values()},
            "experts": "shared_outer" if is_shared else "per_expert",
        }

    def tensors(self) -> Mapping[str, Tensor]:
        import torch

        stored, folder = self._open(), self._path.parent
        tensors: dict[str, Tensor] = {}
        per_expert: dict[str, dict[int, str]] = {}
        for key, name in self.names.items():
            factors = [factor_name(module, name.letter) for module in name.modules]
            if name.expert is not None:
                per_expert.setdefault(factors[0], {})[name.expert] = key
            else:
                tensors |= zip(
                    factors, self._unfused(key, stored[key]) if name.is_fused else [stored[key]], strict=True
                )
        count = 1 + max((max(keys) for keys in per_expert.values()), default=0)
        for keys in per_expert.values():
            first = keys[min(keys)]
            for expert in range(count):
                if expert not in keys or self._shapes[keys[expert]] != self._shapes[first]:
                    key = re.sub(r"experts\.\d+", f"experts.{expert}", first)
                    raise InputError(
                        f"{folder}: {key} is missing, or shaped unlike {first}: use a whole adapter of one rank"
                    )

        def read(factor: str) -> Tensor:
            if factor in tensors:
                return tensors[factor]
            return torch.stack([stored[per_expert[factor][expert]] for expert in range(count)])

        return LazyTensors([*tensors, *per_expert], read)

    def check_copies(self, base: Base, share: Mapping[str, Cut] | None) -> None:
        """PEFT would load its copy of an embedding or a head over the base's, which nibble keeps."""
        for key in self._shapes:
            if not (name := copy_of_base(key)):
                continue
            name = name if name in base.shapes else f"{EMBEDDING}.weight"  # A tied head.
            is_same = self._shapes[key] == base.shapes[name]
            if is_same and (share is None or name in share):
                cut = share[name] if share else None
                copy = self._open()[key][cut or ()]
                is_same = copy.equal(base.read(name, cut=cut).to(copy.dtype))
            if not is_same:
                raise InputError(
                    f"{self._path} holds {key}, which differs from {name} of {base.name}: use the base that the "
                    "adapter was trained on, or merge the adapter with PEFT and use the result as the base"
                )

    def _unfused(self, key: str, tensor: Tensor) -> list[Tensor]:
        """A stack for each of the fused parameter's modules."""
        name = self.names[key]
        parts, (rank, _) = len(name.modules), self.config.size_of(name.spelled)
        if tensor.ndim != 2 or tensor.shape[0 if name.letter == "A" else 1] % rank:
            raise InputError(f"{self._path}: {key} is {list(tensor.shape)}, which does not fit r={rank} in {CONFIG}")
        if name.letter == "A":  # [experts * rank, in]
            return parts * [tensor.unflatten(0, (-1, rank))]
        b = tensor.unflatten(1, (rank, -1)).permute(2, 0, 1)  # From [out, rank * experts].
        if self._family and self._family.interleaves_experts:
            return [b[:, part::parts] for part in range(parts)]
        return list(b.tensor_split(parts, dim=1))

    def _read_shapes(self) -> dict[str, Shape]:
        if self._path.name == _PICKLED:
            return {key: tuple(tensor.shape) for key, tensor in self._open().items()}
        with open_tensors(self._path, "numpy") as file:  # Which loads no torch.
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}

    def _open(self) -> Mapping[str, Tensor]:
        if self._path.name == WEIGHTS:
            return tensor_file(self._path, mapped=True)
        import torch

        try:
            stored = torch.load(self._path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(self._path))
            return {str(key): tensor.detach() for key, tensor in stored.items()}
        except Exception as error:  # Unpickling raises errors of many unrelated families.
            raise InputError(
                f"{self._path} is damaged, or holds more than tensors ({type(error).__name__}): copy it again, or "
                "save the adapter as safetensors"
            ) from error
