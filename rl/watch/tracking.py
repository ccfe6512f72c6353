"""Sending the metrics to wandb. metrics.jsonl is the authority, so no failure of wandb stops a run."""

import netrc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from nibble.core.progress import log
from nibble.rl.recipe.masking import hidden
from nibble.rl.recipe.schema import Recipe
from nibble.rl.recipe.stored import shown_recipe
from nibble.rl.store.episode_lines import episode_line, shortened
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.signs import Row
from nibble.rl.watch.turn_blocks import blocks_of
from nibble.rollout.play.episodes import Episode

_FINISH_SECONDS = 60.0
_STAGE_OF = {"sft": "sft", "val": "sft"} | dict.fromkeys(("dapo", "rollout", "env", "guard", "target"), "dapo")
_IN_BOTH_STAGES = ("train/", "eval/")
_EPISODES, _TRANSCRIPT_CHARACTERS = 8, 8000


class Tracker:
    """Without a wandb run, it does nothing."""

    def __init__(self, folder: RunFolder, run: Any = None) -> None:
        self._folder, self.run = folder, run
        self._defined = {"run_step", "sft/step", "dapo/step"}

    def send(self, count: int = 1) -> None:
        """The last `count` lines."""
        rows = self._folder.rows
        for number in range(len(rows) - count, len(rows)):
            logged = _as_logged(rows[number], number + 1)
            # wandb drops a `step=` that is lower than the last, as steps repeated after a resume are.
            for name in sorted(logged.keys() - self._defined):
                self.call("define_metric", name, step_metric=_axis_of(name))
                self._defined.add(name)
            self.call("log", logged)

    def show(self, section: str, episodes: Sequence[Episode], video: Path | None = None) -> None:
        """They go with the next line."""
        try:
            if self.run:
                self.run.log(_media(section, episodes, video), commit=False)
        except Exception as error:  # The curves can do without them.
            log.warning(f"wandb did not take the sample episodes ({error}). They are in the run folder")

    def alert(self, title: str, text: str, level: str = "WARN") -> None:
        self.call("alert", title, hidden(text), level)

    def finish(self, exit_code: int) -> None:
        self.call("finish", exit_code)

    def call(self, method: str, *args: Any, **kwargs: Any) -> None:
        try:
            if self.run:
                getattr(self.run, method)(*args, **kwargs)
        except Exception as error:
            log.warning(f"wandb failed ({error}). metrics.jsonl has every step, and the next launch sends them again")
            self.run = None


@contextmanager
def wandb_tracker(recipe: Recipe, folder: RunFolder) -> Iterator[Tracker]:
    """Begins by sending again the lines since wandb last ended cleanly, as a kill loses the latest of them."""
    mode: str = recipe.wandb.mode
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE") or ("online" if _is_logged_in() else "offline")
    if mode == "disabled":
        yield Tracker(folder)
        return
    if mode == "offline":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Or wandb still calls home.
    import wandb

    owns_service = wandb.run is None
    _note_delivered(folder, delivered := min(_delivered(folder) or 0, len(folder.rows)))
    as_asked = _start(recipe, folder, mode)
    if not as_asked and owns_service:  # It holds on to the id of a run that failed to start.
        Tracker(folder, wandb).call("teardown")
    tracker = Tracker(folder, as_asked or (_start(recipe, folder, "offline") if mode != "offline" else None))
    exit_code = 1
    try:
        tracker.send(len(folder.rows) - delivered)
        yield tracker
        exit_code = 0
    finally:
        tracker.finish(exit_code)
        if as_asked and tracker.run:
            _note_delivered(folder, len(folder.rows))
        if owns_service:
            Tracker(folder, wandb).call("teardown")


def send_what_was_lost(recipe: Recipe, folder: RunFolder) -> None:
    """For a run that has nothing left to train."""
    if (delivered := _delivered(folder)) is not None and delivered < len(folder.rows):
        with wandb_tracker(recipe, folder):
            log.info(f"sending {len(folder.rows) - delivered} steps that wandb may lack")


def _start(recipe: Recipe, folder: RunFolder, mode: Any) -> Any:
    import wandb

    arguments, sys.argv = sys.argv, sys.argv[:1]  # wandb sends the command line, where an override may be a secret.
    try:
        seconds = float(os.environ.get("WANDB_FINISH_TIMEOUT") or _FINISH_SECONDS)  # Or it waits for ever.
        return wandb.init(
            project=recipe.wandb.project,
            name=folder.path.name,
            id=folder.run_id,
            resume=None if mode == "offline" else "allow",
            reinit="create_new",
            mode=mode,
            dir=folder.path,
            config=shown_recipe(recipe),
            settings=wandb.Settings(silent=True, console="off", finish_timeout=seconds, finish_timeout_raises=True),
        )
    except Exception as error:
        fate = "without it" if mode == "offline" else "with wandb offline, and the next launch sends its steps"
        log.warning(f"wandb did not start ({error}), so the run goes on {fate}")
        return None
    finally:
        sys.argv = arguments


def _marker(folder: RunFolder) -> Path:
    return folder.path / "wandb" / "delivered"


def _delivered(folder: RunFolder) -> int | None:
    """How many lines wandb is known to have."""
    try:
        return int(_marker(folder).read_text() or 0)
    except (OSError, ValueError):
        return None


def _note_delivered(folder: RunFolder, count: int) -> None:
    _marker(folder).parent.mkdir(exist_ok=True)
    _marker(folder).write_text(str(count))


def _is_logged_in() -> bool:
    """Looks where `wandb login` writes. Asking wandb itself would contact its server."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _as_logged(row: Row, number: int) -> dict[str, Any]:
    """A metric has one axis, so those that both stages have are also sent under the stage's name."""
    copied = {name: value for name, value in row.items() if name == "step" or name.startswith(_IN_BOTH_STAGES)}
    return row | {"run_step": number} | {f"{row['stage']}/{name}": value for name, value in copied.items()}


def _axis_of(name: str) -> str:
    stage = _STAGE_OF.get(name.partition("/")[0])
    return f"{stage}/step" if stage else "run_step"


def _media(section: str, episodes: Sequence[Episode], video: Path | None) -> dict[str, Any]:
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
    line = episode_line(episode)
    parts = [f"[system] {line['system']}"] if line["system"] else []
    for at, turn in enumerate(line["turns"]):
        if at and (parent := turn["parent"]) != at - 1:
            parts.append("[a new prompt]" if parent is None else f"[goes on from turn {parent + 1}]")
        parts += [f"[{block.heading}] {block.text}" for block in blocks_of(turn, line["system"])]
    return shortened("\n".join(parts).encode(errors="replace").decode(), _TRANSCRIPT_CHARACTERS)
