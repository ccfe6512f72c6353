"""Writing down each step: in the run folder, in wandb and on the terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nibble.core.errors import CheckFailed, InputError
from nibble.rl.recipe.schema import Stage
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.display import StepDisplay
from nibble.rl.watch.signs import Row
from nibble.rl.watch.tracking import Tracker
from nibble.rollout.play.groups import Collection


class Journal:
    def __init__(
        self,
        folder: RunFolder,
        tracker: Tracker,
        display: StepDisplay,
        show_every: int,
        after_first_step: Callable[[], None],
    ) -> None:
        """wandb gets a table of episodes once in `show_every` steps. `after_first_step` is for each stage."""
        self._folder, self._tracker, self._display, self._show_every = folder, tracker, display, show_every
        self._after_first_step, self._shown_stage = after_first_step, None

    @property
    def adapter_name(self) -> str:
        """Of the adapter as the last recorded step left it."""
        return "{stage}-{step}".format(**self._folder.rows[-1]) if self._folder.rows else "initial"

    def begin_step(self, metrics: dict[str, float]) -> None:
        """`metrics` are known already, and go on the step's line."""
        self._early, self._began = dict(metrics), time.perf_counter()

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start, key = time.perf_counter(), f"perf/{name}_time"
        yield
        self._early[key] = self._early.get(key, 0.0) + time.perf_counter() - start

    def keep_episodes(self, step: int, groups: Collection) -> None:
        self._folder.write_groups(step, groups)
        if step == 1 or step % self._show_every == 0:
            self._tracker.show("rollout", [episode for group in groups.drawn for episode in group.episodes])

    @contextmanager
    def line(self, stage: Stage, step: int, metrics: dict[str, float]) -> Iterator[Row]:
        """The step's metrics, to add to. They are written at the end, even if a check stops the run."""
        row: Row = {"stage": stage, "step": step, **metrics, **self._early}
        row["perf/step_time"] = time.perf_counter() - self._began
        try:
            yield row
        except (CheckFailed, InputError):
            self._write(row)
            raise
        self._write(row)

    def show(self, steps: int, is_last: bool) -> None:
        stage = self._folder.rows[-1]["stage"]
        self._display.show([row for row in self._folder.rows[-100:] if row["stage"] == stage], steps, is_last)
        if stage != self._shown_stage:
            self._shown_stage = stage
            self._after_first_step()

    def _write(self, row: Row) -> None:
        self._folder.append(row)
        self._tracker.send()
