"""Checkpoints: folders that appear whole or not at all."""

import re
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policy.adapter_files import read_spec
from policy.errors import InputError
from policy.files import flush_to_disk, open_tensors, read_json, read_versioned, sha256_of, write_versioned
from policy.prepare import expert_format
from policy.settings import ModelSettings
from policy.source import find_source
from rl.schema import STAGES, Stage

FORMAT_VERSION = 1
_STATE, _HEALTHY = "checkpoint.json", "healthy"
_CONFIG = "config."

Fill = Callable[[Path], dict[str, str]]
"""Writes a checkpoint's adapter and optimizer into a folder. Returns each file's SHA-256, by its path in there."""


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

    def damage(self, reading_all: bool = True) -> str | None:
        """What is wrong with it, if anything. Headers alone show a file that is cut short, but not a changed byte."""
        try:
            state = read_json(self.folder / _STATE)
            if state.get("format_version", FORMAT_VERSION) == FORMAT_VERSION:  # A later one is refused as such.
                _check_files(self.folder)
                if "model" not in state:
                    return f"{_STATE} does not say what it was trained on"
                if (
                    reading_all
                    and (stored := state.get("sha256"))
                    and stored != (found := _checksums(self.folder, stored))
                ):
                    return f"{min(name for name in stored if stored[name] != found[name])} does not match its checksum"
        except (InputError, OSError) as error:
            return str(error)
        return None

    @property
    def is_marked_healthy(self) -> bool:
        return (self.folder / _HEALTHY).exists()

    def mark_healthy(self) -> None:
        """A resume from it takes away the line of the metrics that showed this."""
        if not self.is_marked_healthy:
            (self.folder / _HEALTHY).touch()

    def set_aside(self, reason: str) -> Path:
        """Under a name that is no checkpoint's, in place of any that was set aside before as the same."""
        shutil.rmtree(aside := self.folder.with_suffix(f".{reason}"), ignore_errors=True)
        return self.folder.rename(aside)

    def delete(self) -> None:
        shutil.rmtree(
            self.folder.rename(_fresh_scratch(self.folder.parent))
        )  # Half deleted, it must not pass for whole.

    def check_identity(self, identity: dict[str, Any]) -> None:
        stored = self._identity()
        for key, value in identity.items():
            if key.startswith(_CONFIG) and key not in stored:  # A later transformers writes more keys.
                continue
            if stored.get(key) != value:
                change = "other weights" if key == "model.base" else f"{stored.get(key)}, not {value}"
                raise InputError(
                    f"{self.folder} was trained with {key} as {change}: change it back, or choose a new run_dir"
                )

    def config_changes(self, identity: dict[str, Any]) -> list[str]:
        """Keys that the base's config has gained or lost. Saving it with another transformers does that too."""
        stored = self._identity()
        return [
            f"the base's {key} has been {'removed' if key in stored else 'added'}"
            for key in sorted(stored.keys() ^ identity.keys())
            if key.startswith(_CONFIG) and any(name.startswith(_CONFIG) for name in stored)
        ]

    def _identity(self) -> dict[str, Any]:
        return read_versioned(self.folder / _STATE, FORMAT_VERSION).get("model", {})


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
    """Of those that are not plainly damaged."""
    newest_first = reversed(list_checkpoints(run_dir / "checkpoints"))
    return next((checkpoint for checkpoint in newest_first if not checkpoint.damage(reading_all=False)), None)


def check_trained_on(run_dir: Path, model: ModelSettings) -> None:
    if checkpoint := newest_checkpoint(run_dir):
        checkpoint.check_identity(model_identity(model))


def folder_name(stage: Stage, step: int) -> str:
    return f"{stage}-{step:06d}"


def write_checkpoint(checkpoint: Checkpoint, identity: dict[str, Any], fill: Fill) -> None:
    root = checkpoint.folder.parent
    draft = _fresh_scratch(root)
    try:
        draft.mkdir(parents=True)
        checksums = fill(draft)
        _check_files(draft)  # The trainer wrote them, perhaps from another node.
        state = {"stage": checkpoint.stage, "step": checkpoint.step, "model": identity, "sha256": checksums}
        write_versioned(draft / _STATE, FORMAT_VERSION, state)
        for path in [*draft.rglob("*"), draft]:
            flush_to_disk(path)
    except OSError:
        _fresh_scratch(root)  # The disk may be full, and the next launch needs room.
        raise
    draft.rename(checkpoint.folder)
    flush_to_disk(root)


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(pool.map(lambda name: (name, sha256_of(folder / name)), names))


def _check_files(folder: Path) -> None:
    read_spec(folder / "adapter")
    open_tensors(folder / "optimizer.safetensors", "numpy")


def _fresh_scratch(root: Path) -> Path:
    shutil.rmtree(root / ".partial", ignore_errors=True)
    return root / ".partial"
