"""Sending the metrics to wandb. metrics.jsonl is the authority, so no failure of wandb stops a run."""

import logging
import netrc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from rl import wandb_views
from rl.run_folder import RunFolder
from rl.schema import Recipe
from rollout.episodes import Episode

_FINISH_SECONDS = 60.0

log = logging.getLogger("nibble")


class Tracker:
    """Without a wandb run, it does nothing."""

    def __init__(self, folder: RunFolder, run: Any = None) -> None:
        self._folder, self.run = folder, run
        self._defined = {"run_step", "sft/step", "dapo/step"}

    def send(self, count: int = 1) -> None:
        """The last `count` lines."""
        rows = self._folder.rows
        for number in range(len(rows) - count, len(rows)):
            logged = wandb_views.as_logged(rows[number], number + 1)
            # wandb drops a `step=` that is lower than the last, as steps repeated after a resume are.
            for name in sorted(logged.keys() - self._defined):
                self.call("define_metric", name, step_metric=wandb_views.axis_of(name))
                self._defined.add(name)
            self.call("log", logged)

    def show(self, section: str, episodes: Sequence[Episode], video: Path | None = None) -> None:
        """They go with the next line."""
        try:
            if self.run:
                self.run.log(wandb_views.media(section, episodes, video), commit=False)
        except Exception as error:  # The curves can do without them.
            log.warning(f"wandb did not take the sample episodes ({error}). They are in the run folder")

    def alert(self, title: str, text: str, level: str = "WARN") -> None:
        self.call("alert", title, text, level)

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
            config=recipe.model_dump(mode="json"),
            settings=wandb.Settings(silent=True, console="off", finish_timeout=seconds, finish_timeout_raises=True),
        )
    except Exception as error:
        fate = "without it" if mode == "offline" else "with wandb offline, and the next launch sends its steps"
        log.warning(f"wandb did not start ({error}), so the run goes on {fate}")
        return None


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
