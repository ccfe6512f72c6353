"""Starting the actors, and proving their wiring."""

import logging
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from rl.actors import RemoteTrainer, RemoteWorker, wait_until_started
from rl.cluster import ray_cluster
from rl.placement import Slot, beside_trainer, placement
from rl.plan import make_plan
from rl.run_folder import RunFolder
from rl.schema import Recipe
from rl.threads import with_threads
from rollout.rollouts import Rollouts
from rollout.settings import RolloutSettings
from rollout.sglang.servable import check_servable
from rollout.sglang.site import Site

EngineLauncher = Callable[[int, Slot], RemoteWorker]

log = logging.getLogger("nibble")


def start_actors(
    stack: ExitStack, recipe: Recipe, shared: Path, folder: RunFolder | None = None
) -> tuple[RemoteTrainer, Rollouts | None]:
    """With their wiring proved, and a canary in place of the adapter. `shared` is a folder that every node can see."""
    model, settings, targets = recipe.model, recipe.rollout, recipe.model.lora.targets
    colocates = recipe.plays and settings.colocate
    stack.enter_context(ray_cluster())
    replicas = settings.replicas if recipe.plays and not colocates else 0
    places = stack.enter_context(placement(model.device, recipe.trainer.ranks, replicas, _server_gpus(recipe)))
    places = with_threads(places, settings)
    log.info(
        f"loading {model.base}, on {'GPUs' if places.device == 'cuda' else 'the CPU'}, with {recipe.trainer.layout}"
    )
    launch_engine = _engine_launcher(recipe, places.device, shared, folder) if recipe.plays else None
    trainer = RemoteTrainer(stack, places.trainer, shared, model, recipe.trainer, recipe.seed)
    rollouts = _start_rollouts(stack, launch_engine, places.rollouts, settings) if launch_engine and replicas else None
    wait_until_started(trainer, *(rollouts.workers if rollouts else ()))
    trainer.load_canary(targets)
    trainer.check_gradients()
    log.info(f"every LoRA factor gets a gradient: {', '.join(targets)}")
    if launch_engine and colocates:  # Only now, as SGLang sizes its cache by the memory that it finds free.
        trainer.release_memory()
        each = settings.gpus if places.device == "cuda" else 1
        slots = beside_trainer(places.trainer, trainer.gpus(), settings.replicas, each)
        rollouts = _start_rollouts(stack, launch_engine, slots, settings)
        wait_until_started(*rollouts.workers)
    if rollouts:
        rollouts.prove_targets(trainer, targets)
        log.info("the engines apply each of these as the trainer does")
    return trainer, rollouts


def start_engines(stack: ExitStack, recipe: Recipe, stored: Path) -> Rollouts:
    """With no trainer. `stored` is something that every node must be able to see."""
    settings = recipe.rollout.model_copy(update={"colocate": False, "routing_replay": False})
    recipe = recipe.model_copy(update={"rollout": settings})
    stack.enter_context(ray_cluster())
    places = stack.enter_context(placement(recipe.model.device, 0, settings.replicas, _server_gpus(recipe)))
    places = with_threads(places, settings)
    rollouts = _start_rollouts(stack, _engine_launcher(recipe, places.device, stored, None), places.rollouts, settings)
    wait_until_started(*rollouts.workers)
    return rollouts


def _server_gpus(recipe: Recipe) -> int | None:
    if recipe.rollout.engine == "embedded" or not recipe.plays:
        return None
    return recipe.rollout.gpus if recipe.rollout.launches_servers else 0


def _engine_launcher(recipe: Recipe, device: str, stored: Path, folder: RunFolder | None) -> EngineLauncher:
    model, settings, cache_tokens = recipe.model.model_copy(update={"device": device}), recipe.rollout, None
    if settings.engine == "sglang":
        check_servable(model, settings, device == "cuda")
    if settings.colocate and device == "cuda" and not (cache_tokens := make_plan(recipe).cache_tokens):
        log.warning("the plan knows no GPU that fits, so SGLang will size its own cache: set plan.gpu")

    def launch_engine(index: int, slot: Slot) -> RemoteWorker:
        site = Site(index, cache_tokens=cache_tokens)
        if folder:
            run_id = f"{folder.run_id}{zlib.crc32(bytes(folder.path.resolve())):08x}"  # A copy of it has the same id.
            site = replace(site, log=folder.path / "engines" / f"sglang-{index}.log", run_id=run_id)
        name = f"{'SGLang' if settings.engine == 'sglang' else 'embedded'} engine {index}"
        arguments = model, recipe.env, settings, recipe.trainer.token_budget, site, recipe.chat, recipe.eval_env
        return RemoteWorker(name, slot, stored, settings, *arguments)

    return launch_engine


def _start_rollouts(stack: ExitStack, launch: EngineLauncher, slots: list[Slot], settings: RolloutSettings) -> Rollouts:
    shares_gpus = any(slot.shares_gpu for slot in slots)
    return stack.enter_context(closing(Rollouts(lambda index: launch(index, slots[index]), settings, shares_gpus)))
