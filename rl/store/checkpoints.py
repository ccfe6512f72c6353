"""Checkpoints: folders that appear whole or not at all."""

import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.core.errors import InputError
from nibble.core.files import flush_to_disk, read_json, read_versioned, sha256_of, write_versioned
from nibble.policy.base.held import new_format
from nibble.policy.base.source import find_description, find_source
from nibble.policy.lora.files import read_spec
from nibble.policy.settings import ModelChoice
from nibble.policy.tensor_files import open_tensors
from nibble.rl.recipe.schema import STAGES, Stage
from nibble.rl.store.tokenizer_digests import tokenizer_digest

FORMAT_VERSION = 1
_STATE, _HEALTHY, _BEST, HISTORY = "checkpoint.json", "healthy", "best", "history.json"
_CONFIG, _TOKENIZER = "config.", "tokenizer"

Fill = Callable[[Path], dict[str, str]]
"""Writes a checkpoint's adapter and optimizer into a folder. Returns each file's SHA-256, by its path in there."""


def model_identity(model: ModelChoice) -> dict[str, Any]:
    """What a stored adapter is bound to."""
    lora = {f"model.lora.{key}": value for key, value in model.lora.model_dump(mode="json").items()}
    made = new_format(find_description(model.base, model.layers), model.quant)
    source = find_source(model.base, model.layers)
    stored = source.scheme.four_bit_format if "experts" in source.targets else None
    base = {
        "model.layers": model.layers,
        "model.base": source.fingerprint(),
        "model.quant": made or stored or "none",
        _TOKENIZER: tokenizer_digest(source.folder),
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
                if reading_all:
                    return _mismatch(self.folder, state.get("sha256") or {})
        except (InputError, OSError) as error:
            return str(error)
        return None

    def adapter_damage(self) -> str | None:
        """As `damage`, for a reader that needs no optimizer, which is most of the bytes."""
        try:
            stored = read_versioned(self.folder / _STATE, FORMAT_VERSION).get("sha256") or {}
            read_spec(self.folder / "adapter")
            return _mismatch(self.folder, {name: stored[name] for name in stored if name.startswith("adapter/")})
        except (InputError, OSError) as error:
            return str(error)

    @property
    def quant(self) -> str | None:
        """The format of the experts that it was trained on, or the one that nibble gave to a dense model."""
        return self._identity().get("model.quant")

    @property
    def is_marked_healthy(self) -> bool:
        return (self.folder / _HEALTHY).exists()

    def mark_healthy(self) -> None:
        """A resume from it takes away the line of the metrics that showed this."""
        if not self.is_marked_healthy:
            (self.folder / _HEALTHY).touch()

    @property
    def best_after_collapse(self) -> str | None:
        """If the guard went back to it, the name of the best checkpoint, by steps that its own history lacks."""
        return path.read_text() if (path := self.folder / _BEST).exists() else None

    def mark_gone_back_to(self, best: "Checkpoint") -> None:
        self.mark_healthy()
        (self.folder / _BEST).write_text(best.folder.name)

    def set_aside(self, reason: str) -> Path:
        """Under a name that is no checkpoint's, in place of any that was set aside before as the same."""
        shutil.rmtree(aside := self.folder.with_suffix(f".{reason}"), ignore_errors=True)
        return self.folder.rename(aside)

    def delete(self) -> None:
        # Half deleted, it must not pass for whole.
        shutil.rmtree(self.folder.rename(_fresh_scratch(self.folder.parent)))

    def check_identity(self, identity: dict[str, Any]) -> None:
        stored = self._identity()
        for key, value in identity.items():
            if key.startswith(_CONFIG) and key not in stored:  # A later transformers writes more keys.
                continue
            if key == _TOKENIZER:
                if stored.get(key) not in (None, value):  # With none on record, nothing is known to have changed.
                    raise InputError(
                        f"{self.folder} was trained with a tokenizer that gives other ids than that of model.base: "
                        "restore its tokenizer.json, or choose a new run_dir"
                    )
            elif stored.get(key) != value:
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


def checkpoint_in(folder: Path) -> Checkpoint | None:
    """Under whatever name it has been set aside or copied."""
    if not (folder / _STATE).exists():
        return None
    state = read_versioned(folder / _STATE, FORMAT_VERSION)
    return Checkpoint(folder, state.get("stage", "sft"), state.get("step", 0))


def folder_name(stage: Stage, step: int) -> str:
    return f"{stage}-{step:06d}"


def write_checkpoint(checkpoint: Checkpoint, identity: dict[str, Any], history: str, fill: Fill) -> None:
    root = checkpoint.folder.parent
    draft = _fresh_scratch(root)
    try:
        draft.mkdir(parents=True)
        checksums = fill(draft)
        (draft / HISTORY).write_text(history)
        checksums |= {HISTORY: sha256_of(draft / HISTORY)}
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


def _mismatch(folder: Path, stored: dict[str, str]) -> str | None:
    with ThreadPoolExecutor() as pool:
        found = dict(pool.map(lambda name: (name, sha256_of(folder / name)), stored))
    return next((f"{name} does not match its checksum" for name in sorted(stored) if found[name] != stored[name]), None)


def _check_files(folder: Path) -> None:
    read_spec(folder / "adapter")
    open_tensors(folder / "optimizer.safetensors", "numpy")


def _fresh_scratch(root: Path) -> Path:
    shutil.rmtree(root / ".partial", ignore_errors=True)
    return root / ".partial"
