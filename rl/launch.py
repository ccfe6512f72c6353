"""Starting the actors, proving their wiring, and handing them to the loop."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from policy.messages import Sample
from rl.actors import RemoteTrainer, Rollouts, wait_until_started
from rl.cluster import ray_cluster
from rl.display import StepDisplay
from rl.loop import run_dapo, run_sft
from rl.placement import placement
from rl.run import Run
from rl.run_folder import RunFolder
from rl.schema import Recipe
from rl.steps import steps_left
from rl.tracking import wandb_logger
from rollout.groups import group_seeds

log = logging.getLogger("nibble")


def start_actors(stack: ExitStack, recipe: Recipe, shared: Path) -> tuple[RemoteTrainer, Rollouts | None]:
    """With their wiring proved, and a canary in place of the adapter. `shared` is a folder that every node can see."""
    model, env = recipe.model, recipe.env if recipe.plays else None
    stack.enter_context(ray_cluster())
    places = stack.enter_context(placement(model.device, recipe.trainer.ranks, recipe.rollout.replicas if env else 0))
    log.info(
        f"loading {model.base}, on {'GPUs' if places.device == 'cuda' else 'the CPU'}, with {recipe.trainer.layout}"
    )
    trainer = RemoteTrainer(stack, places.trainer, shared, model, recipe.trainer, recipe.seed)
    budget = recipe.trainer.token_budget
    rollouts = Rollouts(stack, places.rollouts, shared, model, env, recipe.rollout, budget) if env else None
    wait_until_started(trainer, rollouts)
    _prove_wiring(recipe, trainer, rollouts)
    return trainer, rollouts


def launch(recipe: Recipe, folder: RunFolder, sft_rows: Sequence[Sample]) -> None:
    with ExitStack() as stack:
        model = recipe.model
        if folder.checkpoint:  # Its adapter says which factors there are. The recipe's warm start may be gone.
            model = model.model_copy(update={"warm_start": str(folder.path / "adapter")})
        trainer, rollouts = start_actors(stack, recipe.model_copy(update={"model": model}), folder.path)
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
        if recipe.sft:
            run_sft(run, trainer, sft_rows, recipe.sft, recipe.seed)
        if recipe.dapo and rollouts and steps_left(recipe, folder, "dapo"):
            run_dapo(run, trainer, rollouts, recipe.dapo, recipe.rollout.temperature, recipe.seed)


def _prove_wiring(recipe: Recipe, trainer: RemoteTrainer, rollouts: Rollouts | None) -> None:
    targets = recipe.model.lora.targets
    trainer.load_canary(targets)
    trainer.check_gradients()
    log.info(f"every LoRA factor gets a gradient: {', '.join(targets)}")
    if rollouts:
        rollouts.prove_targets(trainer, targets)
        log.info("the engines apply each of these as the trainer does")
