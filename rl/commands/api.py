"""The public Python functions. Like every command, they check their input before they import Ray or torch."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from nibble.core.errors import InputError
from nibble.core.progress import log, show_logs
from nibble.policy.base.prepare import prepare_base
from nibble.policy.base.source import find_tokenizer
from nibble.policy.chat.template import ChatTemplate
from nibble.policy.lora.warm_start import check_adapter
from nibble.policy.settings import Quant
from nibble.rl.commands import evaluate as evaluation
from nibble.rl.commands.check import check_engine, check_teacher
from nibble.rl.data.sft_data import SftData
from nibble.rl.data.task_checks import check_not_cloned, check_prompt_lengths
from nibble.rl.plan.planner import check_fits
from nibble.rl.recipe.job import Job, training_job
from nibble.rl.recipe.loading import RecipeSource, load_recipe
from nibble.rl.recipe.masking import secrets_hidden
from nibble.rl.recipe.paths import check_lasting
from nibble.rl.recipe.schema import STAGES
from nibble.rl.recipe.teacher import about_the_teacher
from nibble.rl.steps import steps_left, why_it_is_over
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.store.stored_split import read_run_data
from nibble.rl.watch.display import print_summary
from nibble.rl.watch.tracking import send_what_was_lost
from nibble.trainer.user_loss import UserLoss


@dataclass(frozen=True)
class TrainResult:
    """What a run has left, over all its launches."""

    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of metrics.jsonl: one for each step."""
    adapter: Path
    """The folder of the last checkpoint's adapter."""
    run_dir: Path


@secrets_hidden()
def train(recipe: RecipeSource, *overrides: str) -> TrainResult:
    """Run SFT, then DAPO, going on from the last checkpoint in `run_dir` if there is one.

    `recipe` is a YAML file, a shipped recipe's name or a dict, and each override is `dotted.key=value`.
    Raises `InputError` for bad input, and `CheckFailed` when a safety check stops the run, which is a
    `Collapsed` if it is the collapse guard.
    """
    show_logs()
    typed = load_recipe(recipe, overrides)
    if not any(typed.stage(stage).steps for stage in STAGES):
        raise InputError("the recipe has nothing to train: add an sft or a dapo section, with steps above 0")
    check_lasting(typed.run_dir)
    job = training_job(typed)
    sft_data, folder = _checked_inputs(job), RunFolder(job.recipe)
    with folder.opened():
        for change in folder.recipe_changes():
            log.warning(f"the stored run has another recipe: {change}")
        if any([steps_left(job.recipe, folder, stage) for stage in STAGES]):
            from nibble.rl.launch import launch

            if folder.checkpoint is None:
                check_adapter(job.model)
            if job.recipe.dapo and job.recipe.dapo.kl and folder.checkpoint:
                folder.reference_adapter()  # If it is gone, the run is refused before the load.
            check_teacher(job)
            prepare_base(job.model)  # Here, where its progress shows.
            if job.teacher and job.recipe.teacher_engines:
                with about_the_teacher():
                    prepare_base(job.teacher)
            launch(job, folder, sft_data)
        else:
            log.info(
                f"{folder.path} has already finished, so nothing was trained: raise its steps, or choose a new run_dir"
            )
            folder.prune(is_final=True)
            send_what_was_lost(job.recipe, folder)
        if reason := why_it_is_over(job.recipe, folder):
            log.info(reason)
        if (best := folder.best_checkpoint()) and best != folder.checkpoint:
            log.info(f"the best checkpoint is not the newest, but {best.folder}")
    video = folder.video_path(folder.rows[-1]["stage"]) if folder.rows and "eval/reward" in folder.rows[-1] else None
    print_summary(folder.rows, folder.path / "adapter", video if video and video.exists() else None, typed.env_id)
    return TrainResult(folder.rows, folder.path / "adapter", folder.path)


@secrets_hidden()
def evaluate(
    recipe: RecipeSource, *overrides: str, checkpoint: str | os.PathLike[str] | None = None, episodes: int | None = None
) -> dict[str, float]:
    """Play the recipe's evaluation, and return its metrics under the names that they have in metrics.jsonl.

    `recipe` and `overrides` are as for `train`. `checkpoint` is `last`, `best`, `base`, a checkpoint's name or folder,
    or an adapter's folder. `episodes` replaces `eval.episodes`.
    """
    show_logs()
    typed = load_recipe(recipe, evaluation.with_episodes(overrides, episodes))
    return evaluation.evaluate(typed, None if checkpoint is None else os.fspath(checkpoint))


def load(
    base: str | os.PathLike[str],
    quant: Quant = "auto",
    adapter: str | os.PathLike[str] | None = None,
    dtype: Any = None,
    device_map: Any = None,
) -> Any:
    """A transformers causal LM, all frozen, whose routed experts are in 4 bits. Gradients flow through it.

    `base`, `quant` and `adapter` are as a recipe's `model.base`, `model.quant` and `model.warm_start`. `dtype` is
    that of everything else: by default fp32 on a CPU, and bf16 on a GPU. `device_map` is as in transformers.
    """
    from nibble.policy import library

    return library.load(base, quant, adapter, dtype, device_map)


def _checked_inputs(job: Job) -> SftData:
    recipe = job.recipe
    check_fits(job)
    if recipe.dapo and recipe.dapo.has_own_loss:
        UserLoss(recipe.dapo.loss).check()
    if recipe.env and recipe.plays:
        check_engine(job.model, recipe.rollout, recipe.plan.gpu, recipe.trainer.token_budget)
        longest = recipe.trainer.token_budget - recipe.rollout.max_tokens
        template = cache(lambda: ChatTemplate(find_tokenizer(job.model.base), recipe.chat))
        for args in recipe.eval.args_by_set.values():
            check_prompt_lengths(recipe.env, args, template, longest)
    if not (recipe.sft and recipe.sft.steps and recipe.sft.data):
        return SftData()
    data = read_run_data(Path(recipe.run_dir), recipe.sft, job.model, recipe.chat, recipe.trainer.token_budget)
    log.info(f"SFT trains on {len(data.training):,} samples, and holds out {len(data.validation):,}")
    if recipe.env:
        for args in recipe.eval.args_by_set.values():
            check_not_cloned(recipe.env, args, data.prompts)
    return data
