"""Adapter folders: nibble's own format, and PEFT's for reading. Settings are read without loading torch."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from nibble.core.errors import InputError
from nibble.core.files import read_versioned, sha256_of, write_versioned
from nibble.policy.cuts import Cut, Shape, shape_of, whole
from nibble.policy.lora.factors import adaptable
from nibble.policy.lora.peft_config import CONFIG as PEFT_CONFIG
from nibble.policy.lora.peft_files import PeftAdapter
from nibble.policy.lora.peft_spec import complete_spec
from nibble.policy.models.family import Family
from nibble.policy.settings import AdapterSpec
from nibble.policy.tensor_files import open_tensors, stream_tensors, tensor_file

if TYPE_CHECKING:
    from torch import Tensor

    from nibble.policy.base.checkpoint import Base

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "adapter.json", "adapter.safetensors"

log = logging.getLogger("nibble")


def write_adapter(
    folder: Path, spec: AdapterSpec, shapes: Mapping[str, Shape], dtype: Any, tensors: Iterable[tuple[str, Tensor]]
) -> dict[str, str]:
    """Returns the SHA-256 of each file, by its name."""
    folder.mkdir(parents=True, exist_ok=True)
    checksum = stream_tensors(folder / WEIGHTS, shapes, dtype, tensors)
    described: dict[str, Any] = {"lora": spec.settings.model_dump(), "experts_share_gate_up_a": spec.shares_gate_up_a}
    described |= {"tensors": len(shapes), "model_type": spec.model_type}
    write_versioned(folder / CONFIG, FORMAT_VERSION, described | ({"modules": spec.modules} if spec.modules else {}))
    return {CONFIG: sha256_of(folder / CONFIG), WEIGHTS: checksum}


def read_adapter(folder: Path, family: Family | None = None, mapped: bool = False) -> Mapping[str, Tensor]:
    """In PEFT's files, names and the order of fused rows depend on the `family`. Without one, they are Qwen3-MoE's."""
    return PeftAdapter(folder, family).tensors() if _is_peft(folder) else tensor_file(folder / WEIGHTS, mapped)


def read_for_base(
    folder: Path, base: Base, share: Mapping[str, Cut] | None = None
) -> tuple[AdapterSpec, Mapping[str, Tensor]]:
    """Whole tensors. A rank that has only a `share` of the base reads no more of the base than that."""
    spec = read_spec(folder)
    if not _is_peft(folder):
        return spec, tensor_file(folder / WEIGHTS, mapped=share is not None)
    adapter = PeftAdapter(folder, base.source.family)
    adapter.config.check_with_peft()
    adapter.check_copies(base, share)
    if adapter.beside_text and share is None:
        _note_left_out(folder, len(adapter.beside_text), adapter.beside_text[0])
    tensors, matrices = adapter.tensors(), adaptable({name: whole(shape) for name, shape in base.shapes.items()})
    return complete_spec(adapter, spec.settings, tensors, {m: shape_of(cut) for m, cut in matrices.items()}), tensors


@functools.cache
def _note_left_out(folder: Path, count: int, example: str) -> None:
    log.info(f"adapter {folder} has {count} tensors that no text passes through, such as {example}: they are left out")


def read_spec(folder: Path) -> AdapterSpec:
    """Of PEFT's adapters, only the settings."""
    stored: dict[str, Any]
    if _is_peft(folder):
        stored = {"settings": PeftAdapter(folder).settings()}
    else:
        described = read_versioned(folder / CONFIG, FORMAT_VERSION)
        keys = {"settings": "lora", "modules": "modules", "shares_gate_up_a": "experts_share_gate_up_a"}
        stored = {field: described.get(key) for field, key in (keys | {"model_type": "model_type"}).items()}
        open_tensors(folder / WEIGHTS, "numpy")  # A damaged file shows now, not after the base has loaded.
    try:
        return TypeAdapter(AdapterSpec).validate_python(stored)
    except ValidationError as error:
        raise InputError(f"adapter {folder} has invalid settings, so use another: {error}") from None


def _is_peft(folder: Path) -> bool:
    if (folder / CONFIG).is_file():
        return False
    if (folder / PEFT_CONFIG).is_file():
        return True
    raise InputError(
        f"{folder} is not an adapter, as it has neither {CONFIG} nor {PEFT_CONFIG}: "
        "name a run's adapter/ folder, or one that PEFT saved"
    )
