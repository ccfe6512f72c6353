"""Resolving a recipe, once, into all that a command needs to know."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nibble.core.progress import log
from nibble.policy.lora.files import read_spec
from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.settings import LoraSettings, ModelChoice, ModelSpec, Target
from nibble.rl.data.task_checks import checked_evaluation, with_reward_settled
from nibble.rl.plan.outline import targets_of
from nibble.rl.recipe.paths import located
from nibble.rl.recipe.schema import EvalSettings, Recipe
from nibble.rl.recipe.teacher import about_the_teacher, teacher_model
from nibble.rl.store.checkpoints import newest_checkpoint
from nibble.rl.store.pins import as_trained, with_pins, with_teacher_pinned
from nibble.rollout.settings import EnvSettings


@dataclass(frozen=True)
class Job:
    """Making one downloads no weights."""

    recipe: Recipe
    """With nothing left open: its paths are absolute, and it names the base's commit, the day and every LoRA key."""
    model: ModelSpec
    teacher: ModelSpec | None = None
    """The model that DAPO distils. It is `model` with another adapter, unless `recipe.teacher_engines` serve it."""


def training_job(recipe: Recipe) -> Job:
    recipe = _settled(recipe)
    with about_the_teacher():
        recipe = with_teacher_pinned(recipe)
    adapter = Path(warm_start) if (warm_start := recipe.model.warm_start) else None
    if adapter and (checkpoint := newest_checkpoint(Path(recipe.run_dir))):
        adapter = checkpoint.folder / "adapter"  # The warm start may be gone by now.
    job = _job(recipe, resolve_model(recipe.model, adapter, partial(_default_targets, recipe)))
    return replace(job, teacher=teacher_model(job.recipe, job.model))


def playing_job(recipe: Recipe, adapter: Path | None, run_dir: Path | None = None) -> Job:
    """With no trainer. `run_dir` is the run that trained `adapter`, whose LoRA keys replace the recipe's."""
    recipe = _settled(recipe, run_dir)
    recipe = recipe.changed(rollout=recipe.rollout.changed(colocate=False, routing_replay=False))
    lora: LoraSettings = read_spec(adapter).settings if adapter and run_dir else recipe.model.lora
    model = resolve_model(recipe.model.changed(lora=lora), adapter, partial(_default_targets, recipe))
    return _job(recipe, model, run_dir)


def _default_targets(recipe: Recipe, model: ModelChoice) -> tuple[Target, ...]:
    """Those that the base has, and that the run's engine can apply."""
    targets, causes = targets_of(model), recipe.rollout.kind.unserved_targets(model) if recipe.plays else {}
    for target in filter(causes.get, targets):
        log.info(f"the LoRA targets leave out {target}: {causes[target]}")
    return tuple(target for target in targets if target not in causes) or targets  # The engine's check refuses those.


def _settled(recipe: Recipe, run_dir: Path | None = None) -> Recipe:
    recipe = located(recipe)
    if recipe.env:
        env = with_reward_settled(recipe.env, is_needed=not (recipe.dapo and recipe.dapo.teacher))
        recipe = recipe.changed(env=env, eval=_checked_sets(env, recipe.eval))
    return with_pins(recipe, run_dir)


def _checked_sets(env: EnvSettings, settings: EvalSettings) -> EvalSettings:
    """By default, `episodes` becomes enough for the largest set."""
    if settings.temperature == 0 and settings.samples > 1:
        log.warning(
            f"eval.temperature=0 is greedy, so a task's {settings.samples} samples differ only if the environment "
            "does, and pass@K is otherwise pass@1: set eval.samples=1, or a temperature above 0"
        )
    checked = [
        checked_evaluation(env, settings.changed(args=args), f"eval.sets.{name}" if name else "eval.args")
        for name, args in settings.args_by_set.items()
    ]
    return settings.changed(episodes=max(one.episodes for one in checked))


def _job(recipe: Recipe, model: ModelSpec, run_dir: Path | None = None) -> Job:
    model = as_trained(model, run_dir or Path(recipe.run_dir))
    return Job(recipe.changed(model=recipe.model.changed(lora=model.lora)), model)
