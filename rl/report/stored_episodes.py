"""A run's episode files and replays, in the order of training. Those of steps that have no line are left out."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policy.errors import InputError
from rl.report.stored_run import StoredRun, number, whole_lines
from rl.schema import STAGES, Stage


@dataclass(frozen=True)
class StoredTurn:
    observation: str
    action: str
    reward: float


@dataclass(frozen=True)
class StoredEpisode:
    seed: Any
    reward: float
    info: dict[str, float]
    labels: dict[str, str]
    system: str
    turns: list[StoredTurn]
    stop_reason: str
    failure: str | None
    """Why it was dropped."""


@dataclass(frozen=True)
class EpisodeFile:
    path: Path
    stage: Stage
    step: int
    """0 is before any training."""
    replay: Path | None = None
    """Where an evaluation's GIF is, if it has one. None for a step's training episodes."""

    @property
    def moment(self) -> str:
        return f"{self.stage.upper()} step {self.step}" if self.step else "the start"

    @property
    def title(self) -> str:
        return f"{'evaluation' if self.replay else 'training'} at {self.moment}"

    def read(self) -> list[StoredEpisode]:
        try:
            return [_episode(line) for line in whole_lines(self.path)]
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


def ranked(episodes: list[StoredEpisode]) -> list[StoredEpisode]:
    """Those that were not dropped, best first. Of equals the earliest leads, as it is the one that is filmed."""
    scored = [episode for episode in episodes if episode.failure is None]
    return sorted(scored, key=lambda episode: math.inf if math.isnan(episode.reward) else -episode.reward)


def _episode(line: dict[str, Any]) -> StoredEpisode:
    return StoredEpisode(
        seed=line["seed"],
        reward=number(line["reward"]),
        info={name: number(value) for name, value in line["info"].items()},
        labels={name: str(value) for name, value in line.get("labels", {}).items()},
        system=str(line.get("system") or ""),
        turns=[StoredTurn(str(t["observation"]), str(t["action"]), number(t["reward"])) for t in line["turns"]],
        stop_reason=str(line.get("stop_reason", "")),
        failure=str(line.get("failure", "")) if line["reward"] is None else None,
    )
