"""`nibble eval`: playing with a checkpoint, with no trainer."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from nibble.core.errors import InputError
from nibble.core.progress import log
from nibble.policy.base.prepare import prepare_base
from nibble.policy.lora.warm_start import check_adapter
from nibble.rl.commands.check import check_engine
from nibble.rl.eval_metrics import metrics_of_sets
from nibble.rl.evaluation import film_best, play_evaluation
from nibble.rl.recipe.job import Job, playing_job
from nibble.rl.recipe.schema import Recipe
from nibble.rl.store.checkpoints import model_identity
from nibble.rl.store.chosen_adapter import check_is_the_runs_warm_start, choose_adapter


def with_episodes(overrides: Sequence[str], episodes: int | None) -> list[str]:
    return [*overrides] if episodes is None else [*overrides, f"eval.episodes={episodes}"]


def evaluate(typed: Recipe, checkpoint: str | None, video: Path | None = None) -> dict[str, float]:
    """`video` gets the best episode of the first set."""
    if typed.env is None or not typed.eval.episodes:
        raise InputError("there is nothing to play: set env.id, and eval.episodes above 0")
    if video and (video.suffix.lower() != ".gif" or video.is_dir() or not video.parent.is_dir()):
        raise InputError(f"cannot write a video to {video}: name a .gif file in a folder that exists")
    job = job_with(typed, checkpoint)
    recipe, adapter = job.recipe, job.model.adapter
    log.info(f"evaluating {adapter or f'{job.model.base}, with no adapter'}")
    check_engine(job.model, recipe.rollout, recipe.plan.gpu, recipe.trainer.token_budget)
    prepare_base(job.model)

    from nibble.rl.cluster.startup import start_engines

    with ExitStack() as stack:
        rollouts = start_engines(stack, job, adapter or Path(os.sep))
        filmed = next(iter(recipe.eval.args_by_set))
        if video and not rollouts.traits(filmed).can_film:
            raise InputError(f"{typed.env.id} has no rgb_array render mode: leave out --video")
        if adapter:
            rollouts.load_stored(adapter)
        played = play_evaluation(rollouts, recipe.eval, recipe.seed)
        if video:
            film_best(rollouts, played[filmed], video)
    return metrics_of_sets(played, recipe.eval.samples)


def job_with(recipe: Recipe, checkpoint: str | None) -> Job:
    """`checkpoint` is `base`, or what `choose_adapter` takes. None is the last."""
    if checkpoint == "base":
        return playing_job(recipe, None)
    run_dir, warm_start = Path(os.path.abspath(os.path.expanduser(recipe.run_dir))), recipe.model.warm_start
    if checkpoint is None and warm_start:
        check_is_the_runs_warm_start(run_dir, os.path.abspath(os.path.expanduser(warm_start)))
    chosen = choose_adapter(run_dir, checkpoint or "last")
    job = playing_job(recipe, chosen.folder, chosen.run_dir or run_dir)
    if chosen.checkpoint:
        chosen.checkpoint.check_identity(model_identity(job.model))
    else:
        check_adapter(job.model)
    return job
