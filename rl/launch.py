"""Taking the actors to where the run stands, and handing them to the loop."""

import logging
from collections import Counter
from contextlib import ExitStack
from functools import partial

from policy.errors import CheckFailed
from policy.settings import ModelSettings
from rl.actors import RemoteTrainer, TrainerDown
from rl.checkpoints import Checkpoint
from rl.demonstrations import teacher_episodes
from rl.display import StepDisplay
from rl.loop import run_dapo, run_sft
from rl.memory.usage import log_usage
from rl.plan import plan_for_a_gpu
from rl.run import Run
from rl.run_folder import RunFolder
from rl.schema import Recipe
from rl.sft_data import SftData
from rl.startup import start_actors
from rl.steps import steps_left
from rl.tracking import Tracker, wandb_tracker
from rollout.rollouts import Rollouts

log = logging.getLogger("nibble")


def launch(recipe: Recipe, folder: RunFolder, sft_data: SftData) -> None:
    with ExitStack() as stack:
        loaded = recipe.model_copy(update={"model": _model_to_load(recipe, folder)})
        trainer, rollouts = start_actors(stack, loaded, folder.path, folder)
        if recipe.sft and rollouts and recipe.records_teacher and steps_left(recipe, folder, "sft"):
            episodes = teacher_episodes(rollouts.demonstrate, recipe.sft.teacher_episodes, recipe.seed)
            sft_data = SftData([sample for episode in episodes for sample in episode.samples()])
        folder.write_recipe()
        tracker = stack.enter_context(wandb_tracker(recipe, folder))

        deaths: Counter[Checkpoint | None] = Counter()
        while True:
            try:
                if rollouts:
                    rollouts.make_room()  # Until an engine is next needed.
                if deaths:
                    trainer.restart(_model_to_load(recipe, folder))
                return _train(recipe, folder, trainer, rollouts, sft_data, tracker)
            except TrainerDown as error:
                deaths[folder.checkpoint] += 1
                _go_back(folder, error, deaths[folder.checkpoint], recipe.trainer.restarts)
                if rollouts:
                    rollouts.forget_adapter()


def _model_to_load(recipe: Recipe, folder: RunFolder) -> ModelSettings:
    """A checkpoint's adapter says which factors there are. The recipe's warm start may be gone."""
    return recipe.model.model_copy(update={"warm_start": str(folder.path / "adapter")} if folder.checkpoint else {})


def _train(
    recipe: Recipe,
    folder: RunFolder,
    trainer: RemoteTrainer,
    rollouts: Rollouts | None,
    sft_data: SftData,
    tracker: Tracker,
) -> None:
    if checkpoint := folder.checkpoint:
        log.info(f"going on from {checkpoint.folder}")
        trainer.restore(checkpoint.folder, recipe.stage(checkpoint.stage))
    else:
        trainer.load_first_adapter()
    planned = plan_for_a_gpu(recipe.model_copy(update={"model": _model_to_load(recipe, folder)}))
    with StepDisplay().live() as display:
        run = Run(recipe, folder, trainer, rollouts, display, tracker, partial(log_usage, planned, trainer.gpu_usage))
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
