"""Taking the actors to where the run stands, and handing them to the loop."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

from policy.messages import Sample
from rl.display import StepDisplay
from rl.loop import run_dapo, run_sft
from rl.run import Run
from rl.run_folder import RunFolder
from rl.schema import Recipe
from rl.startup import start_actors
from rl.steps import steps_left
from rl.tracking import wandb_logger
from rollout.groups import group_seeds

log = logging.getLogger("nibble")


def launch(recipe: Recipe, folder: RunFolder, sft_rows: Sequence[Sample]) -> None:
    with ExitStack() as stack:
        model = recipe.model
        if folder.checkpoint:  # Its adapter says which factors there are. The recipe's warm start may be gone.
            model = model.model_copy(update={"warm_start": str(folder.path / "adapter")})
        trainer, rollouts = start_actors(
            stack, recipe.model_copy(update={"model": model}), folder.path, folder.engine_logs
        )
        if checkpoint := folder.checkpoint:
            log.info(f"going on from {checkpoint.folder}")
            trainer.restore(checkpoint.folder, recipe.stage(checkpoint.stage))
        else:
            trainer.load_first_adapter()

        if recipe.sft and rollouts and recipe.records_teacher and steps_left(recipe, folder, "sft"):
            seeds = [group_seeds(1, recipe.seed, "teacher", n)[0] for n in range(recipe.sft.teacher_episodes)]
            episodes = rollouts.demonstrate(seeds)
            sft_rows = [sample for episode in episodes for sample in episode.samples()]
            if cut := sum(episode.is_over_budget for episode in episodes):
                log.warning(f"{cut} of the teacher's episodes were ended early, at trainer.token_budget")
            log.info(f"recorded {len(sft_rows)} rows in {len(seeds)} episodes of the teacher")

        folder.write_recipe()
        track = stack.enter_context(wandb_logger(recipe, folder))
        run = Run(recipe, folder, trainer, rollouts, stack.enter_context(StepDisplay().live()), track)
        with run.saved_if_engines_are_lost():
            if rollouts:
                rollouts.make_room()  # SFT needs no engine until its evaluation.
            if recipe.sft:
                run_sft(run, trainer, sft_rows, recipe.sft, recipe.seed)
            if recipe.dapo and rollouts and steps_left(recipe, folder, "dapo"):
                run_dapo(run, trainer, rollouts, recipe.dapo, recipe.rollout, recipe.seed)
