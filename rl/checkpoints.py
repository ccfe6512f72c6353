"""Checkpoints: folders that appear whole or not at all."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policy.adapter_files import read_spec
from policy.errors import InputError
from policy.files import flush_to_disk, open_tensors, read_versioned, write_versioned
from policy.prepare import expert_format
from policy.settings import ModelSettings
from policy.source import find_source
from rl.schema import STAGES, Stage

FORMAT_VERSION = 1
_STATE = "checkpoint.json"
_CONFIG = "config."


def model_identity(model: ModelSettings) -> dict[str, Any]:
    """What a stored adapter is bound to."""
    lora = {f"model.lora.{key}": value for key, value in model.lora.model_dump(mode="json").items()}
    source = find_source(model.base, model.layers)
    base = {
        "model.layers": model.layers,
        "model.base": source.fingerprint(),
        "model.quant": expert_format(source, model.quant),
    }
    config = {f"{_CONFIG}{key}": value for key, value in sorted(source.config.items()) if key != "transformers_version"}
    return base | lora | config


def progress_key(stage: Stage, step: int) -> tuple[int, int]:
    """Sorts steps in the order in which a run takes them."""
    return STAGES.index(stage), step


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    stage: Stage
    step: int

    def check_whole(self) -> None:
        try:
            _check_files(self.folder)
        except InputError as error:
            raise InputError(
                f"checkpoint {self.folder} is damaged, so delete it to go on from an older one. {error}"
            ) from None

    def check_identity(self, identity: dict[str, Any]) -> None:
        stored = read_versioned(self.folder / _STATE, FORMAT_VERSION).get("model", {})
        for key, value in identity.items():
            if key.startswith(_CONFIG) and key not in stored:  # A later transformers writes more keys.
                continue
            if stored.get(key) != value:
                change = "other weights" if key == "model.base" else f"{stored.get(key)}, not {value}"
                raise InputError(
                    f"{self.folder} was trained with {key} as {change}: change it back, or choose a new run_dir"
                )


def list_checkpoints(root: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = [
        Checkpoint(folder, stage, int(match[1]))
        for stage in STAGES
        for folder in root.glob(f"{stage}-*")
        if (match := re.fullmatch(rf"{stage}-(\d+)", folder.name))
    ]
    return sorted(found, key=lambda checkpoint: progress_key(checkpoint.stage, checkpoint.step))


def newest_checkpoint(run_dir: Path) -> Checkpoint | None:
    return next(reversed(list_checkpoints(run_dir / "checkpoints")), None)


def check_trained_on(run_dir: Path, model: ModelSettings) -> None:
    if checkpoint := newest_checkpoint(run_dir):
        checkpoint.check_identity(model_identity(model))


def write_checkpoint(
    root: Path, stage: Stage, step: int, identity: dict[str, Any], fill: Callable[[Path], None]
) -> Checkpoint:
    draft = _fresh_scratch(root)
    draft.mkdir(parents=True)
    fill(draft)
    _check_files(draft)  # The trainer wrote them, perhaps from another node.
    write_versioned(draft / _STATE, FORMAT_VERSION, {"stage": stage, "step": step, "model": identity})
    for path in [*draft.rglob("*"), draft]:
        flush_to_disk(path)
    folder = draft.rename(root / f"{stage}-{step:06d}")
    flush_to_disk(root)
    return Checkpoint(folder, stage, step)


def prune_checkpoints(root: Path, keep: int) -> None:
    for checkpoint in list_checkpoints(root)[:-keep]:
        shutil.rmtree(checkpoint.folder.rename(_fresh_scratch(root)))  # Half deleted, it must not pass for whole.


def _check_files(folder: Path) -> None:
    read_spec(folder / "adapter")
    open_tensors(folder / "optimizer.safetensors", "numpy")


def _fresh_scratch(root: Path) -> Path:
    shutil.rmtree(root / ".partial", ignore_errors=True)
    return root / ".partial"
