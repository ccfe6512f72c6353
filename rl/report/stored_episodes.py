"""A run's episode files and replays, in the order of training. Those of steps that have no line are left out."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.core.errors import InputError
from nibble.rl.recipe.schema import STAGES, Stage
from nibble.rl.report.stored_run import StoredRun, number, whole_lines


@dataclass(frozen=True)
class StoredEpisode:
    seed: Any
    reward: float
    info: dict[str, float]
    labels: dict[str, str]
    system: str
    turns: list[dict[str, Any]]
    """As stored: of a long run's turns, few are ever looked at."""
    stop_reason: str
    failure: str | None
    """How its environment failed."""
    task: dict[str, Any]
    penalty: float
    eval_set: str
    group: int | None
    trained: bool
    in_sample: bool
    """False if its group was stored only for being well paid."""


@dataclass(frozen=True)
class EpisodeFile:
    path: Path
    stage: Stage
    step: int
    """0 is before any training."""
    replay: Path | None = None
    """Where an evaluation's GIF is, if it has one. None for a step's training episodes."""

    @property
    def is_evaluation(self) -> bool:
        return self.replay is not None

    @property
    def dapo_step(self) -> int:
        """0 is before DAPO."""
        return self.step if self.stage == "dapo" else 0

    @property
    def moment(self) -> str:
        return f"{self.stage.upper()} step {self.step}" if self.step else "the start"

    @property
    def kind(self) -> str:
        return "evaluation" if self.is_evaluation else "training"

    @property
    def title(self) -> str:
        return f"{self.kind} at {self.moment}"

    @property
    def size(self) -> int:
        with suppress(OSError):  # `read` says what is wrong.
            return self.path.stat().st_size
        return 0

    def read(self) -> list[StoredEpisode]:
        with self.damage_explained():
            return [_episode(line) for line in whole_lines(self.path)]

    @contextmanager
    def damage_explained(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self.path} has a line that is no episode ({error!r}): delete that line") from None


def episode_files(run: StoredRun) -> list[EpisodeFile]:
    folder = run.path / "episodes"
    stored = {path.stem for path in folder.glob("*.jsonl")}
    files = []

    def add_evaluation(name: str, stage: Stage, step: int) -> None:
        if f"{name}-eval" in stored:
            files.append(EpisodeFile(folder / f"{name}-eval.jsonl", stage, step, folder / f"{name}.gif"))

    if run.rows and "start_eval/reward" in run.rows[0]:
        add_evaluation("start", run.rows[0]["stage"], 0)
    for stage in STAGES:
        names = {row["step"]: f"{stage}-{row['step']:06d}" for row in run.rows_of(stage)}
        evaluated = {step for step, _ in run.points(stage, "eval/reward")}
        # The evaluation that ends a stage has no step in its name, and a run that is extended goes on past it.
        ending = max((step for step in evaluated if f"{names[step]}-eval" not in stored), default=None)
        for step, name in names.items():
            if name in stored:
                files.append(EpisodeFile(folder / f"{name}.jsonl", stage, step))
            if step in evaluated:
                add_evaluation(stage if step == ending else name, stage, step)
    return files


def _episode(line: dict[str, Any]) -> StoredEpisode:
    return StoredEpisode(
        seed=line["seed"],
        reward=number(line["reward"]),
        info={name: number(value) for name, value in line["info"].items()},
        labels={name: str(value) for name, value in line.get("labels", {}).items()},
        system=str(line.get("system") or ""),
        turns=line["turns"],
        stop_reason=str(line.get("stop_reason", "")),
        failure=str(line.get("failure", "")) if "failure" in line or line["reward"] is None else None,
        task=line.get("task", {}),
        penalty=number(line.get("penalty") or None),
        eval_set=str(line.get("set", "")),
        group=group if type(group := line.get("group")) is int else None,
        trained=bool(line.get("trained")),
        in_sample=bool(line.get("in_sample", True)),
    )
