"""When a run saves: on schedule, and when it is cut short between two updates."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nibble.core.errors import CheckFailed, Collapsed, InputError
from nibble.core.progress import log
from nibble.rl.recipe.schema import CheckpointSettings, Stage
from nibble.rl.store.checkpoints import Fill
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.interruption import Interruption
from nibble.rl.watch.signs import Row
from nibble.trainer.interface import TrainerDown


class Checkpointer:
    def __init__(self, folder: RunFolder, fill: Fill, settings: CheckpointSettings) -> None:
        self._folder, self._fill, self._settings = folder, fill, settings
        self._interruption, self._saved_at = Interruption(), time.monotonic()
        self._lines_before_update = -1
        self.task_order = folder.task_order
        """Where the step after the last update draws its tasks. Each checkpoint holds it."""

    def save_start(self) -> None:
        self._folder.save_start(self._fill)
        self._saved_at = time.monotonic()

    def save_if_due(self, row: Row, is_last: bool) -> None:
        """Call it once `row` is written, so that a checkpoint never lacks its line."""
        if is_last or "eval/reward" in row or self._settings.is_due(row["step"], time.monotonic() - self._saved_at):
            self._save(row["stage"], row["step"])
        self._folder.prune(is_final=is_last)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """From a step's first change to the adapter until it is recorded. An interruption waits for the end."""
        with self._interruption.put_off():
            self._lines_before_update = len(self._folder.rows)
            yield

    @contextmanager
    def saving_if_cut_short(self) -> Iterator[None]:
        with self._interruption.listening():
            try:
                yield
            except (Collapsed, TrainerDown):
                raise
            except (CheckFailed, InputError, KeyboardInterrupt):
                with suppress(TrainerDown):  # The signal, or the failure, may have reached it too.
                    if not self._interruption.is_urgent:
                        self._save_last_step()
                raise

    def save_now(self) -> None:
        if self._unsaved_step():
            with self._interruption.put_off():
                self._save_last_step()

    def _unsaved_step(self) -> tuple[Stage, int] | None:
        """None in the middle of an update, when the trainer is not as any line left it."""
        saved, rows = self._folder.checkpoint, self._folder.rows
        last = (rows[-1]["stage"], rows[-1]["step"]) if rows and len(rows) > self._lines_before_update else None
        return None if saved and (saved.stage, saved.step) == last else last

    def _save(self, stage: Stage, step: int) -> None:
        self._folder.save_checkpoint(stage, step, self._fill, self.task_order)
        self._saved_at = time.monotonic()  # From the end of the save, so that slow storage still leaves time to train.

    def _save_last_step(self) -> None:
        if unsaved := self._unsaved_step():
            self._save(*unsaved)
            self._folder.prune(is_final=False)
        if saved := self._folder.checkpoint:
            log.warning(f"the run is saved at {saved.stage} step {saved.step}")
