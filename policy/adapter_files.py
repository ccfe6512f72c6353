"""Adapter folders: nibble's own format, and PEFT's for reading. Settings are read without loading torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from policy import peft_files
from policy.cuts import Shape
from policy.errors import InputError
from policy.files import open_tensors, read_versioned, sha256_of, stream_tensors, tensor_file, write_versioned
from policy.settings import AdapterSpec, ModelSettings

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "adapter.json", "adapter.safetensors"


def write_adapter(
    folder: Path, spec: AdapterSpec, shapes: Mapping[str, Shape], dtype: Any, tensors: Iterable[tuple[str, Tensor]]
) -> dict[str, str]:
    """Returns the SHA-256 of each file, by its name."""
    folder.mkdir(parents=True, exist_ok=True)
    checksum = stream_tensors(folder / WEIGHTS, shapes, dtype, tensors)
    described: dict[str, Any] = {"lora": spec.settings.model_dump(), "experts_share_gate_up_a": spec.shares_gate_up_a}
    described["tensors"] = len(shapes)
    write_versioned(folder / CONFIG, FORMAT_VERSION, described | ({"modules": spec.modules} if spec.modules else {}))
    return {CONFIG: sha256_of(folder / CONFIG), WEIGHTS: checksum}


def read_adapter(folder: Path, mapped: bool = False) -> Mapping[str, Tensor]:
    return peft_files.read_adapter(folder) if _is_peft(folder) else tensor_file(folder / WEIGHTS, mapped)


def read_for_base(
    folder: Path, matrices: Mapping[str, Shape], mapped: bool = False
) -> tuple[AdapterSpec, Mapping[str, Tensor]]:
    """PEFT's config says which modules it adapts only by patterns, so it takes the base's `matrices` to read it."""
    spec, tensors = read_spec(folder), read_adapter(folder, mapped)
    return (peft_files.complete_spec(folder, spec.settings, tensors, matrices) if _is_peft(folder) else spec), tensors


def read_spec(folder: Path) -> AdapterSpec:
    """Of PEFT's adapters, only the settings."""
    stored: dict[str, Any]
    if _is_peft(folder):
        stored = {"settings": peft_files.read_settings(folder)}
    else:
        described = read_versioned(folder / CONFIG, FORMAT_VERSION)
        keys = {"settings": "lora", "modules": "modules", "shares_gate_up_a": "experts_share_gate_up_a"}
        stored = {field: described.get(key) for field, key in keys.items()}
        open_tensors(folder / WEIGHTS, "numpy")  # A damaged file shows now, not after the base has loaded.
    try:
        return TypeAdapter(AdapterSpec).validate_python(stored)
    except ValidationError as error:
        raise InputError(f"adapter {folder} has invalid settings, so use another: {error}") from None


def with_warm_start_settings(model: ModelSettings) -> ModelSettings:
    """Take the `lora` keys from the warm start, and refuse a recipe that contradicts it."""
    if model.warm_start is None:
        return model
    stored = read_spec(Path(model.warm_start)).settings
    for key, found in stored.model_dump(mode="json").items():
        asked = model.lora.model_dump(mode="json")[key]
        if key in model.lora.model_fields_set and asked != found:
            spelled = str(found).replace("'", "").replace(" ", "")
            raise InputError(
                f"adapter {model.warm_start} has {key} {found}, but model.lora.{key} is {asked}: "
                f"set model.lora.{key}={spelled}"
            )
    return model.model_copy(update={"lora": stored})


def _is_peft(folder: Path) -> bool:
    if (folder / CONFIG).is_file():
        return False
    if (folder / peft_files.CONFIG).is_file():
        return True
    raise InputError(
        f"{folder} is not an adapter, as it has neither {CONFIG} nor {peft_files.CONFIG}: "
        "name a run's adapter/ folder, or one that PEFT saved"
    )
