"""Taking the actors to where the run stands, and handing them to the loop."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from nibble.core.errors import CheckFailed
from nibble.core.progress import log
from nibble.rl.cluster.remote_trainer import RemoteTrainer
from nibble.rl.cluster.startup import start_actors
from nibble.rl.commands.demonstrations import teacher_episodes
from nibble.rl.data.sft_data import SftData
from nibble.rl.loop import run_dapo, run_sft
from nibble.rl.plan.planner import plan_for_a_gpu, tokens_without_recompute
from nibble.rl.plan.report import log_usage
from nibble.rl.recipe.job import Job
from nibble.rl.run import Run
from nibble.rl.steps import steps_left
from nibble.rl.store.checkpoints import Checkpoint
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.display import StepDisplay
from nibble.rl.watch.tracking import Tracker, wandb_tracker
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.fleet.teacher import TeacherEngines
from nibble.trainer.interface import TrainerDown


def launch(job: Job, folder: RunFolder, sft_data: SftData) -> None:
    recipe = job.recipe
    with ExitStack() as stack:
        trainer, rollouts, teacher = start_actors(stack, _where_it_stands(job, folder), folder.path, folder)
        if recipe.sft and rollouts and recipe.records_teacher and steps_left(recipe, folder, "sft"):
            episodes = teacher_episodes(rollouts.demonstrate, recipe.sft.teacher_episodes, recipe.seed)
            sft_data = SftData([sample for episode in episodes for sample in episode.samples()])
        if recipe.sft and recipe.sft.data and sft_data.training:
            folder.write_split(recipe.sft.validation, sft_data)
        folder.write_recipe()
        tracker = stack.enter_context(wandb_tracker(recipe, folder))

        deaths: Counter[Checkpoint | None] = Counter()
        while True:
            try:
                if rollouts:
                    rollouts.make_room()  # Until an engine is next needed.
                if deaths:
                    trainer.restart(_where_it_stands(job, folder).model)
                return _train(job, folder, trainer, rollouts, teacher, sft_data, tracker)
            except TrainerDown as error:
                deaths[folder.checkpoint] += 1
                _go_back(folder, error, deaths[folder.checkpoint], recipe.trainer.restarts)
                if rollouts:
                    rollouts.forget_adapter()


def _where_it_stands(job: Job, folder: RunFolder) -> Job:
    """A checkpoint's adapter says which factors there are. The recipe's warm start may be gone."""
    return replace(job, model=job.model.changed(adapter=folder.path / "adapter")) if folder.checkpoint else job


def _train(
    job: Job,
    folder: RunFolder,
    trainer: RemoteTrainer,
    rollouts: Rollouts | None,
    teacher: TeacherEngines | None,
    sft_data: SftData,
    tracker: Tracker,
) -> None:
    recipe = job.recipe
    if checkpoint := folder.checkpoint:
        log.info(f"going on from {checkpoint.folder}")
        trainer.restore(checkpoint.folder, recipe.stage(checkpoint.stage))
    else:
        trainer.load_first_adapter()
    current, kept_tokens = _where_it_stands(job, folder), 0
    if recipe.trainer.recompute == "auto":
        trainer.recompute_above(kept_tokens := tokens_without_recompute(current, *trainer.capacity()))
    planned = plan_for_a_gpu(current, kept_tokens)
    with StepDisplay(recipe.env_id).live() as display:
        usage = partial(log_usage, planned, trainer.gpu_usage)
        run = Run(recipe, folder, trainer, rollouts, display, tracker, usage, teacher)
        with run.saved_if_cut_short():
            if recipe.sft:
                run_sft(run, trainer, sft_data, recipe.sft, recipe.seed)
            if recipe.dapo and rollouts and steps_left(recipe, folder, "dapo"):
                run_dapo(run, trainer, rollouts, recipe.dapo, recipe.rollout, recipe.seed)


def _go_back(folder: RunFolder, error: TrainerDown, deaths: int, restarts: int) -> None:
    origin = folder.checkpoint.folder if folder.checkpoint else "the start"
    if deaths > restarts:
        raise CheckFailed(
            f"{error}\nIt has used up trainer.restarts={restarts}: look for a lack of memory or a failing node, "
            f"and the same command goes on from {origin}"
        ) from None
    log.warning(f"{error}\nRestart {deaths} of {restarts} begins, from {origin}")
    folder.rewind()
