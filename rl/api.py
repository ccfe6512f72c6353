"""What the commands do. Each checks its input before it imports Ray or torch."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal

from policy.adapter_files import read_spec
from policy.errors import InputError
from policy.jsonl import read_rows, token_ids
from policy.messages import Ids
from policy.prepare import check_warm_start, prepare_base, with_lora_resolved
from policy.progress import show_logs
from policy.settings import Quant
from policy.source import find_source
from rl.check_engine import check_engine
from rl.checkpoints import check_trained_on, newest_checkpoint
from rl.cluster import ray_cluster
from rl.display import print_summary
from rl.job_paths import check_lasting
from rl.memory.report import Plan
from rl.plan import check_fits, make_plan
from rl.process import prepare_model_process
from rl.prompt_check import check_prompt_lengths
from rl.recipe import load_recipe, with_absolute_paths
from rl.run_folder import RunFolder, has_trained_on_every_row, nearest_folder, newest_adapter
from rl.schema import STAGES, Recipe
from rl.sft_data import SftData, read_sft_data
from rl.steps import steps_left, why_it_is_over
from rl.tracking import send_what_was_lost

log = logging.getLogger("nibble")


def train(recipe: str | os.PathLike[str], *overrides: str) -> None:
    """Run SFT, then DAPO, going on from the last checkpoint in `run_dir` if there is one.

    `recipe` is a YAML file or a shipped recipe's name, and each override is `dotted.key=value`.
    Raises `InputError` for bad input, and `CheckFailed` when a safety check stops the run, which is a
    `Collapsed` if it is the collapse guard.
    """
    show_logs()
    typed = load_recipe(os.fspath(recipe), overrides)
    if not any(typed.stage(stage).steps for stage in STAGES):
        raise InputError("the recipe has nothing to train: add an sft or a dapo section, with steps above 0")
    check_lasting(typed.run_dir)
    check_fits(_with_first_adapter(typed))
    if typed.plays:
        check_engine(_with_first_adapter(typed))
    settings = _with_stored_split(_resolve_for_training(typed))
    check_prompt_lengths(settings)
    sft_data = SftData()
    if (sft := settings.sft) and sft.steps and sft.data:
        base, budget = find_source(settings.model.base, settings.model.layers), settings.trainer.token_budget
        sft_data = read_sft_data(Path(sft.data), base.folder, budget, settings.chat, sft.validation)
        log.info(f"SFT trains on {len(sft_data.training):,} rows, and holds out {len(sft_data.validation):,}")

    folder = RunFolder(settings)
    with folder.opened():
        for change in folder.recipe_changes():
            log.warning(f"the stored run has another recipe: {change}")
        if any([steps_left(settings, folder, stage) for stage in STAGES]):
            from rl.launch import launch

            if folder.checkpoint is None:
                check_warm_start(settings.model)
            prepare_base(settings.model)  # Here, where its progress shows.
            launch(settings, folder, sft_data)
        else:
            log.info(
                f"{folder.path} has already finished, so nothing was trained: raise its steps, or choose a new run_dir"
            )
            folder.prune(is_final=True)
            send_what_was_lost(settings, folder)
        if reason := why_it_is_over(settings, folder):
            log.info(reason)
        if (best := folder.best_checkpoint()) and best != folder.checkpoint:
            log.info(f"the best checkpoint by evaluation is not the newest, but {best.folder}")
    video = folder.video_path(folder.rows[-1]["stage"]) if folder.rows and "eval/reward" in folder.rows[-1] else None
    print_summary(folder.rows, folder.path / "adapter", video if video and video.exists() else None)


def plan(recipe: str, overrides: Sequence[str]) -> Plan:
    return make_plan(_with_first_adapter(load_recipe(recipe, overrides)))


def check(recipe: str, overrides: Sequence[str]) -> Iterator[str]:
    from rl.check import run_checks

    return run_checks(_with_first_adapter(load_recipe(recipe, overrides)))


def demos(recipe: str, overrides: Sequence[str], out: Path, episodes: int | None) -> None:
    settings = with_absolute_paths(load_recipe(recipe, overrides))

    from rl.demonstrations import write_demonstrations

    write_demonstrations(settings, out, episodes)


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
    from policy import library

    return library.load(base, quant, adapter, dtype, device_map)


def evaluate(recipe: str, overrides: Sequence[str], episodes: int | None, video: Path | None) -> dict[str, float]:
    """Play with the run's newest adapter."""
    settings = with_absolute_paths(load_recipe(recipe, overrides))
    count = settings.eval.episodes if episodes is None else episodes
    if (env := settings.env) is None or count < 1:
        raise InputError("there is nothing to play: set env.id, and --episodes above 0")
    if video and (video.suffix.lower() != ".gif" or video.is_dir() or not video.parent.is_dir()):
        raise InputError(f"cannot write a video to {video}: name a .gif file in a folder that exists")
    adapter = newest_adapter(Path(settings.run_dir))
    model = settings.model.model_copy(update={"lora": read_spec(adapter).settings, "warm_start": str(adapter)})
    check_trained_on(adapter.parent, model)
    settings = settings.model_copy(update={"model": model})
    check_engine(settings)
    prepare_base(model)

    from rl.evaluation import evaluation_metrics, film_best, play_evaluation
    from rl.startup import start_engines

    with ExitStack() as stack:
        rollouts = start_engines(stack, settings, adapter)
        if video and not rollouts.can_film():
            raise InputError(f"{env.id} has no rgb_array render mode: leave out --video")
        rollouts.load_stored(adapter)
        played = play_evaluation(rollouts, count, settings.seed)
        if video:
            film_best(rollouts, played, video)
    return evaluation_metrics(played)


def score(
    recipe: str, overrides: Sequence[str], tokens: Path, side: Literal["trainer", "engine"]
) -> Iterator[list[float]]:
    """For each line of `tokens`, the log-probability of every token after the first."""
    settings = with_absolute_paths(load_recipe(recipe, overrides))
    prepare_model_process(use_gpu=settings.model.device != "cpu")
    model = with_lora_resolved(settings.model)
    vocabulary = find_source(model.base, model.layers).config["vocab_size"]
    sequences = read_rows(tokens, lambda row: token_ids(row, vocabulary))
    check_warm_start(model)
    if side == "trainer" and settings.trainer.ranks > 1:
        yield from _score_on_ranks(settings.model_copy(update={"model": model}), sequences)
        return
    from policy.devices import model_device

    if model.device == "cuda" and model_device().type != "cuda":
        raise InputError("model.device is cuda, and torch sees no GPU here: set model.device=cpu")
    if side == "trainer":
        from trainer.trainer import Trainer

        yield from Trainer(model, settings.trainer, settings.seed).score(sequences)
    else:
        model = model.model_copy(update={"device": model_device().type})
        yield from _score_with_engine(settings.model_copy(update={"model": model}), sequences)


def _score_with_engine(recipe: Recipe, sequences: Sequence[Ids]) -> Iterator[list[float]]:
    from rollout.sglang.site import Site
    from rollout.worker import make_engine

    check_engine(recipe)
    model, settings = recipe.model, recipe.rollout.model_copy(update={"colocate": False, "routing_replay": False})
    with closing(make_engine(model, settings, Site(), max(map(len, sequences), default=1))) as engine:
        if model.warm_start:
            engine.load_stored(Path(model.warm_start))
        yield from (engine.score(ids, model.warm_start) for ids in sequences)


def _score_on_ranks(recipe: Recipe, sequences: Sequence[Ids]) -> list[list[float]]:
    from rl.actors import RemoteTrainer, wait_until_started
    from rl.placement import placement
    from rl.threads import with_threads

    prepare_base(recipe.model)
    with ray_cluster(), placement(recipe.model.device, recipe.trainer.ranks, 0) as places, ExitStack() as stack:
        slots = with_threads(places, recipe.rollout).trainer
        trainer = RemoteTrainer(stack, slots, nearest_folder(recipe.run_dir), recipe.model, recipe.trainer, recipe.seed)
        wait_until_started(trainer)
        return trainer.score(sequences)


def _with_first_adapter(recipe: Recipe) -> Recipe:
    recipe = with_absolute_paths(recipe)
    model = recipe.model
    if model.warm_start and (checkpoint := newest_checkpoint(Path(recipe.run_dir))):
        # It stands in for the warm start, which may be gone by now.
        model = model.model_copy(update={"warm_start": str(checkpoint.folder / "adapter")})
    return recipe.model_copy(update={"model": model})


def _with_stored_split(recipe: Recipe) -> Recipe:
    """Rows that have been trained on cannot be held out, and leaving them out would change every later batch."""
    if (sft := recipe.sft) and sft.data and sft.validation is None and has_trained_on_every_row(recipe.run_dir):
        return recipe.model_copy(update={"sft": sft.model_copy(update={"validation": 0.0})})
    return recipe


def _resolve_for_training(recipe: Recipe) -> Recipe:
    recipe = with_absolute_paths(recipe)
    lora = with_lora_resolved(_with_first_adapter(recipe).model).lora
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"lora": lora})})
