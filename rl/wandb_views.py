"""What wandb is shown: the axis of each metric, a table of episodes, and a replay."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl.signs import Row
from rollout.episodes import Episode

_STAGE_OF = {"sft": "sft", "val": "sft"} | dict.fromkeys(("dapo", "rollout", "env", "guard", "target"), "dapo")
_IN_BOTH_STAGES = ("train/", "eval/")
_EPISODES, _TRANSCRIPT_CHARACTERS = 8, 8000


def as_logged(row: Row, number: int) -> dict[str, Any]:
    """A metric has one axis, so those that both stages have are also sent under the stage's name."""
    copied = {name: value for name, value in row.items() if name == "step" or name.startswith(_IN_BOTH_STAGES)}
    return row | {"run_step": number} | {f"{row['stage']}/{name}": value for name, value in copied.items()}


def axis_of(name: str) -> str:
    stage = _STAGE_OF.get(name.partition("/")[0])
    return f"{stage}/step" if stage else "run_step"


def media(section: str, episodes: Sequence[Episode], video: Path | None) -> dict[str, Any]:
    """The table runs evenly from the best episode to the worst."""
    import wandb

    ranked = sorted((episode for episode in episodes if not episode.failure), key=lambda episode: -episode.reward)
    places = sorted({round(n * (len(ranked) - 1) / (_EPISODES - 1)) for n in range(_EPISODES)}) if ranked else []
    rows = [
        [episode.seeds.env, episode.reward, len(episode.turns), episode.stop_reason, _transcript(episode)]
        for episode in (ranked[place] for place in places)
    ]
    table = wandb.Table(["seed", "reward", "turns", "stop_reason", "transcript"], rows)
    return {f"{section}/episodes": table} | ({f"{section}/replay": wandb.Video(video, format="gif")} if video else {})


def _transcript(episode: Episode) -> str:
    parts = [f"[system] {episode.system}"] if episode.system else []
    parts += [f"[user] {turn.observation}\n[assistant] {turn.action}" for turn in episode.turns]
    text, half = "\n".join(parts).encode(errors="replace").decode(), _TRANSCRIPT_CHARACTERS // 2
    cut = len(text) - 2 * half
    return text if cut <= 0 else f"{text[:half]}\n[{cut:,} characters more]\n{text[-half:]}"
