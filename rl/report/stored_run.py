"""Reading a run folder that may be in use, or was left by a kill. Nothing here writes to it or locks it."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nibble.core.errors import InputError
from nibble.core.files import read_versioned
from nibble.envs.reporting import EnvReport, report_of
from nibble.rl.recipe.masking import masked
from nibble.rl.recipe.schema import STAGES, Stage
from nibble.rl.store.run_ids import FORMAT_VERSION
from nibble.rl.watch.signs import Row

Points = list[tuple[int, float]]
"""Steps and values."""


@dataclass(frozen=True)
class StoredRun:
    name: str
    path: Path
    recipe: dict[str, Any]
    """As stored, and not validated: it may be an older or a newer nibble's."""
    rows: list[Row]

    def rows_of(self, stage: Stage) -> list[Row]:
        return [row for row in self.rows if row["stage"] == stage]

    def points(self, stage: Stage, metric: str) -> Points:
        return [(row["step"], number(row[metric])) for row in self.rows_of(stage) if metric in row]

    def evaluations(self, stage: Stage, name: str) -> Points:
        """Of `eval/<name>`. Step 0 is the policy that the stage began with."""
        rows, first = self.rows_of(stage), self.rows[:1]
        if not rows:
            return []
        if first[0]["stage"] == stage:
            before, metric = first[0], f"start_eval/{name}"
        else:
            before, metric = self.rows[self.rows.index(rows[0]) - 1], f"eval/{name}"
        return ([(0, number(before[metric]))] if metric in before else []) + self.points(stage, f"eval/{name}")

    def setting(self, key: str) -> Any:
        """None if the recipe lacks the dotted key."""
        value: Any = self.recipe
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    @property
    def env_report(self) -> EnvReport:
        return report_of(str(self.setting("env.id") or ""))


def read_runs(run_dirs: Sequence[Path]) -> list[StoredRun]:
    """A folder that is named twice is read once."""
    folders: dict[str, Path] = {}
    for path in (Path(os.path.expanduser(run_dir)) for run_dir in run_dirs):
        _check_is_run(path)
        folders.setdefault(os.path.realpath(path), path)
    if not folders:
        raise InputError("there is no run to report on: name the run_dir of one or more")
    paths = list(folders.values())
    return [
        StoredRun(name, path, _read_recipe(path / "recipe.yaml"), _read_metrics(path / "metrics.jsonl"))
        for name, path in zip(_distinct_names(paths), paths, strict=True)
    ]


def whole_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A file that is absent has none. A last line with no end is being written, or was cut short by a kill."""
    try:
        with path.open("rb") as file:
            for count, line in enumerate(file, start=1):
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    row = None
                if isinstance(row, dict):
                    yield row
                elif line.endswith(b"\n") and line.strip():
                    raise InputError(f"{path}, line {count} is not a JSON object: delete that line")
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): make it a file that you may read") from None


def number(value: Any) -> float:
    """NaN for what is no number, as the null that other tools write for one."""
    try:
        return float(value) if isinstance(value, int | float) else math.nan
    except OverflowError:
        return math.nan


def _check_is_run(path: Path) -> None:
    if not os.path.isfile(path / "run.json"):
        cause = "it has no run.json" if os.path.isdir(path) else "there is no such folder"
        inside = sorted(path.glob("*/run.json")) if os.path.isdir(path) else []
        example = f", such as {inside[0].parent}" if inside else ""
        raise InputError(f"{path} is not a nibble run, as {cause}: name the run_dir of a recipe that ran{example}")
    read_versioned(path / "run.json", FORMAT_VERSION)


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """The shortest ending of each path that no other has."""
    wholes = [Path(os.path.abspath(path)).parts for path in paths]

    def name(parts: tuple[str, ...]) -> str:
        is_own = (n for n in range(1, len(parts)) if sum(other[-n:] == parts[-n:] for other in wholes) == 1)
        return str(Path(*parts[-next(is_own, len(parts)) :]))

    return [name(parts) for parts in wholes]


def _read_recipe(path: Path) -> dict[str, Any]:
    try:
        recipe = yaml.safe_load(path.read_bytes())
    except FileNotFoundError:  # The run is still loading its base.
        return {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = getattr(error, "problem", error)  # YAML's whole message quotes the line, which may hold a secret.
        raise InputError(f"cannot read {path} ({cause}): restore the file, or delete it") from None
    if not isinstance(recipe, dict):
        raise InputError(f"{path} is not a recipe: restore the file, or delete it")
    return masked(recipe)


def _read_metrics(path: Path) -> list[Row]:
    rows = list(whole_lines(path))
    for count, row in enumerate(rows, start=1):
        if row.get("stage") not in STAGES or type(row.get("step")) is not int:
            raise InputError(f"{path}, line {count} lacks its stage or its step: delete that line")
    return rows
