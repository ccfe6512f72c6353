"""Adapter folders: nibble's own format, and PEFT's for reading. Settings are read without loading torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from policy import peft_files
from policy.errors import InputError
from policy.files import open_tensors, read_tensors, read_versioned, write_versioned
from policy.settings import LoraSettings, ModelSettings

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "adapter.json", "adapter.safetensors"


def write_adapter(folder: Path, settings: LoraSettings, tensors: Mapping[str, Tensor]) -> None:
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / WEIGHTS)
    write_versioned(folder / CONFIG, FORMAT_VERSION, {"lora": settings.model_dump(), "experts_share_gate_up_a": True})


def read_adapter(folder: Path) -> dict[str, Tensor]:
    return peft_files.read_adapter(folder) if _is_peft(folder) else read_tensors(folder / WEIGHTS)


def read_settings(folder: Path) -> LoraSettings:
    stored: Any
    if _is_peft(folder):
        stored = peft_files.read_settings(folder)
    else:
        stored = read_versioned(folder / CONFIG, FORMAT_VERSION).get("lora")
        open_tensors(folder / WEIGHTS, "numpy")  # A damaged file shows now, not after the base has loaded.
    try:
        return LoraSettings.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"adapter {folder} has invalid settings, so use another: {error}") from None


def with_warm_start_settings(model: ModelSettings) -> ModelSettings:
    """Take the `lora` keys from the warm start, and refuse a recipe that contradicts it."""
    if model.warm_start is None:
        return model
    stored = read_settings(Path(model.warm_start))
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
