"""What a recipe leaves open, and a run's first launch settles: the base's commit, and the day."""

import datetime
import os
from contextlib import suppress
from pathlib import Path

from nibble.core.errors import InputError
from nibble.policy.base.source import find_description, is_commit, pinned, split_revision
from nibble.policy.settings import ModelChoice
from nibble.rl.recipe.schema import Recipe
from nibble.rl.recipe.stored import read_stored_recipe
from nibble.rl.store.checkpoints import list_checkpoints, newest_checkpoint


def with_pins(recipe: Recipe, run_dir: Path | None = None) -> Recipe:
    """Those of the stored run, which is by default the recipe's own, and otherwise today's."""
    run_dir, day = run_dir or Path(os.path.expanduser(recipe.run_dir)), datetime.date.today()
    if list_checkpoints(run_dir / "checkpoints") or (run_dir / "adapter").exists():
        with suppress(InputError):  # A resume says that it cannot be compared.
            recipe = with_pins_of(read_stored_recipe(run_dir), recipe)
            # An older nibble stored no day, and wrote this file on the last one that its templates saw.
            day = datetime.date.fromtimestamp((run_dir / "recipe.yaml").stat().st_mtime)
    return _with(recipe, pinned(recipe.model.base), recipe.chat.date or day)


def with_teacher_pinned(recipe: Recipe) -> Recipe:
    """A teacher on the hub stays at its first commit too."""
    if not (recipe.dapo and (teacher := recipe.teacher) and (base := teacher.base)):
        return recipe
    if newest_checkpoint(run_dir := Path(recipe.run_dir)):
        with suppress(InputError):
            stored = read_stored_recipe(run_dir).teacher
            base = _as_before(stored.base, base) if stored and stored.base else base
    return recipe.changed(dapo=recipe.dapo.changed(teacher=teacher.changed(base=pinned(base))))


def with_pins_of(source: Recipe, recipe: Recipe) -> Recipe:
    """`recipe`, with what it leaves open taken from `source`."""
    return _with(recipe, _as_before(source.model.base, recipe.model.base), recipe.chat.date or source.chat.date)


def _as_before(stored: str, base: str) -> str:
    name, revision = split_revision(base)
    return stored if split_revision(stored)[0] == name and not is_commit(revision) else base


def as_trained[Model: ModelChoice](model: Model, run_dir: Path) -> Model:
    """An older nibble quantized no dense model, whatever the recipe said. Such a run keeps the base that it had."""
    if model.quant == "auto" or not (checkpoint := newest_checkpoint(run_dir)):
        return model
    with suppress(InputError):  # The checkpoint then refuses any other format.
        was_ignored = checkpoint.quant == "none" and read_stored_recipe(run_dir).model.quant == model.quant
        if was_ignored and not find_description(model.base, model.layers).anatomy().routed:
            return model.changed(quant="auto")
    return model


def _with(recipe: Recipe, base: str, day: datetime.date | None) -> Recipe:
    model, chat = recipe.model.changed(base=base), recipe.chat.changed(date=day)
    return recipe.changed(model=model, chat=chat)
