"""Starting the actors, and proving their wiring."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import cast

import ray

from nibble.core.progress import log
from nibble.policy.models.targets import learns
from nibble.rl.cluster.connection import ray_cluster
from nibble.rl.cluster.placement import Placement, Slot, beside_trainer, placement, with_threads
from nibble.rl.cluster.remote_trainer import RemoteTrainer
from nibble.rl.cluster.remote_worker import RemoteHandle, RemoteTeacher, RemoteWorker
from nibble.rl.plan.planner import make_plan
from nibble.rl.recipe.job import Job
from nibble.rl.recipe.schema import Recipe
from nibble.rl.store.run_folder import RunFolder
from nibble.rollout.engines.sglang.server_setup import ServerSetup
from nibble.rollout.fleet.interface import Handle
from nibble.rollout.fleet.replicas import on_replica
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.fleet.teacher import TeacherEngines
from nibble.rollout.settings import RolloutSettings

EngineLauncher = Callable[[int, Slot], RemoteWorker]


def start_actors(
    stack: ExitStack, job: Job, shared: Path, folder: RunFolder | None = None
) -> tuple[RemoteTrainer, Rollouts | None, TeacherEngines | None]:
    """With their wiring proved, and a canary in place of the adapter. `shared` is a folder that every node can see."""
    recipe, model, settings = job.recipe, job.model, job.recipe.rollout
    targets = tuple(filter(learns, model.lora.targets))
    colocates = recipe.plays and settings.colocate
    replicas = settings.replicas if recipe.plays and not colocates else 0
    places = _reserved(stack, job, recipe.trainer.ranks, replicas, _server_gpus(recipe), recipe.teacher_engines)
    log.info(
        f"loading {model.base}, on {'GPUs' if places.device == 'cuda' else 'the CPU'}, with {recipe.trainer.layout}"
    )
    launch_engine = _engine_launcher(job, places.device, shared, folder) if recipe.plays else None
    trainer = RemoteTrainer(stack, places.trainer, shared, model, recipe.trainer, recipe.seed)
    rollouts = _start_rollouts(stack, launch_engine, places.rollouts, recipe) if launch_engine and replicas else None
    teacher = _start_teacher(stack, job, places, shared, folder)
    wait_until_started(trainer, *(rollouts.workers if rollouts else ()), *(teacher.workers if teacher else ()))
    trainer.load_canary(targets)
    trainer.check_packing()
    trainer.check_gradients()
    log.info(f"every LoRA factor gets a gradient: {', '.join(targets)}")
    if launch_engine and colocates:  # Only now, as SGLang sizes its cache by the memory that it finds free.
        trainer.release_memory()
        each = settings.gpus if places.device == "cuda" else 1
        slots = beside_trainer(places.trainer, trainer.gpus(), settings.replicas, each)
        rollouts = _start_rollouts(stack, launch_engine, slots, recipe)
        wait_until_started(*rollouts.workers)
    if rollouts:
        rollouts.prove_targets(trainer, targets)
        log.info("the engines apply each of these as the trainer does")
    return trainer, rollouts, teacher


def start_trainer(stack: ExitStack, job: Job, shared: Path) -> RemoteTrainer:
    """With no engine."""
    slots = _reserved(stack, job, job.recipe.trainer.ranks, replicas=0, server_gpus=None).trainer
    wait_until_started(trainer := RemoteTrainer(stack, slots, shared, job.model, job.recipe.trainer, job.recipe.seed))
    return trainer


def start_engines(stack: ExitStack, job: Job, stored: Path) -> Rollouts:
    """With no trainer. `stored` is something that every node must be able to see."""
    recipe = job.recipe
    places = _reserved(stack, job, 0, recipe.rollout.replicas, _server_gpus(recipe))
    rollouts = _start_rollouts(stack, _engine_launcher(job, places.device, stored, None), places.rollouts, recipe)
    wait_until_started(*rollouts.workers)
    return rollouts


def _reserved(
    stack: ExitStack,
    job: Job,
    ranks: int,
    replicas: int,
    server_gpus: int | None,
    teacher: RolloutSettings | None = None,
) -> Placement:
    stack.enter_context(ray_cluster())
    places = stack.enter_context(placement(job.model.device, ranks, replicas, server_gpus, teacher))
    return with_threads(places, job.recipe.rollout)


def _server_gpus(recipe: Recipe) -> int | None:
    if not (recipe.plays and recipe.rollout.kind.has_server):
        return None
    return recipe.rollout.gpus if recipe.rollout.launches_servers else 0


def _engine_launcher(job: Job, device: str, stored: Path, folder: RunFolder | None) -> EngineLauncher:
    recipe, model, settings, cache_tokens = job.recipe, job.model.changed(device=device), job.recipe.rollout, None
    if settings.kind.check:
        settings.kind.check(model, settings, device == "cuda", recipe.trainer.token_budget)
    if settings.colocate and device == "cuda" and not (cache_tokens := make_plan(job).cache_tokens):
        log.warning("the plan knows no GPU that fits, so SGLang will size its own cache: set plan.gpu")

    def launch_engine(index: int, slot: Slot) -> RemoteWorker:
        setup = ServerSetup(index, cache_tokens=cache_tokens)
        if folder:
            run_id = f"{folder.run_id}{zlib.crc32(bytes(folder.path.resolve())):08x}"  # Two folders can share an id.
            setup = replace(setup, log=folder.path / "engines" / f"sglang-{index}.log", run_id=run_id)
        name = f"{settings.kind.title} engine {index}"
        arguments = model, recipe.env, settings, recipe.trainer.token_budget, setup, recipe.chat, recipe.eval_envs
        return RemoteWorker(name, slot, stored, settings, *arguments)

    return launch_engine


def _start_rollouts(stack: ExitStack, launch: EngineLauncher, slots: list[Slot], recipe: Recipe) -> Rollouts:
    shares_gpus = any(slot.shares_gpu for slot in slots)
    assert recipe.env
    failure_reward, steps = recipe.env.failure_reward, recipe.stage("dapo").steps
    rollouts = Rollouts(lambda n: launch(n, slots[n]), recipe.rollout, shares_gpus, failure_reward, steps)
    return stack.enter_context(closing(rollouts))


def _start_teacher(
    stack: ExitStack, job: Job, places: Placement, stored: Path, folder: RunFolder | None
) -> TeacherEngines | None:
    if not (job.teacher and (settings := job.recipe.teacher_engines)):
        return None
    model, longest = job.teacher.changed(device=places.device), job.recipe.trainer.token_budget
    if settings.kind.check:
        settings.kind.check(model, settings, places.device == "cuda", longest)

    def launch(index: int) -> RemoteTeacher:
        setup = ServerSetup(index, log=folder.path / "engines" / f"teacher-{index}.log" if folder else None)
        name, slot = f"the teacher's engine {index}", places.teachers[index]
        return RemoteTeacher(name, slot, model.adapter or stored, settings, model, settings, longest, setup)

    return stack.enter_context(closing(TeacherEngines(launch, settings)))


def wait_until_started(*handles: RemoteTrainer | Handle) -> None:
    """All load at once, and the first to fail ends the wait."""
    actors = cast(tuple[RemoteTrainer | RemoteHandle, ...], handles)  # Every replica here is one of ours.
    by_reference = {reference: handle for handle in actors for reference in handle.starting}
    while by_reference:
        (done,), _ = ray.wait(list(by_reference))
        if isinstance(handle := by_reference.pop(done), RemoteHandle):
            on_replica(handle, lambda replica: replica.wait_until_started())
        else:
            handle.results([done])
