"""`nibble check`: trying on a base's first layers what could otherwise fail after the long load."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import cast

from policy.cuts import shape_of, whole
from policy.errors import CheckFailed
from policy.names import layer_of, target_of
from policy.prepare import check_warm_start, prepare_base, with_lora_resolved
from policy.settings import LoraSettings, Target
from policy.source import find_source, is_at_hand
from rl.check_engine import check_engine
from rl.memory.outline import outline_of
from rl.plan import check_fits
from rl.run_folder import nearest_folder
from rl.schema import Recipe
from rl.sft_data import read_sft_data
from rollout.agreement import likely_causes
from rollout.groups import group_seeds
from rollout.settings import RolloutSettings
from rollout.sglang.client import Client, Keys
from rollout.sglang.inspection import inspect_server
from trainer.layout import Divisible

log = logging.getLogger("nibble")


def run_checks(recipe: Recipe) -> Iterator[str]:
    """Gives a line for each check that passes, and raises at the first that does not."""
    import torch

    from policy.adapter import Adapter
    from policy.base import Base

    check_fits(recipe)
    yield f"recipe: valid, and {recipe.trainer.layout} is possible"

    outline = outline_of(recipe.model, on_gpu=False)
    spec = outline.adapter
    first = recipe.model.model_copy(update={"layers": _enough_layers(outline.model, recipe), "warm_start": None})
    source = find_source(first.base, first.layers)
    if is_at_hand(source, recipe.model.layers):
        count = len(Base(find_source(recipe.model.base, recipe.model.layers)).source.tensor_names)
        yield f"checkpoint: the names, shapes and types of all {count:,} tensors match its config"
        check_warm_start(recipe.model)
        if recipe.model.warm_start:
            yield f"warm start: {recipe.model.warm_start} is whole, and fits the base"
    else:
        yield f"checkpoint: not downloaded, so only its first {first.layers} layers are checked, and no warm start"

    first = with_lora_resolved(first.model_copy(update={"lora": spec.settings}))
    Adapter.of(Base(source), first, torch.float32, "meta")  # Refuses a target that matches nothing.
    counts = dict.fromkeys(first.lora.targets, 0)
    for name, cut in outline.factors({name: whole(shape) for name, shape in outline.model.shapes.items()}).items():
        counts[cast(Target, target_of(name.rsplit(".", 2)[0]))] += math.prod(shape_of(cut))
    yield f"LoRA: {sum(counts.values()):,} parameters: " + ", ".join(f"{n:,} on {kind}" for kind, n in counts.items())
    if (sft := recipe.sft) and sft.steps and sft.data:
        data = read_sft_data(Path(sft.data), source.folder, recipe.trainer.token_budget, recipe.chat, sft.validation)
        rows = [*data.training, *data.validation]
        yield f"SFT data: {len(rows):,} rows, of up to {max(len(row.ids) for row in rows):,} tokens"
    rollout = recipe.rollout.model_copy(update={"replicas": 1})
    if recipe.plays:
        check_engine(recipe.model_copy(update={"model": first}))
    if recipe.plays and rollout.engine == "sglang" and rollout.sglang.urls:
        yield from _try_attached(first.lora, rollout)
        log.warning("your servers hold every layer, so the embedded engine stands in for them from here on")
        rollout = rollout.model_copy(update={"engine": "embedded", "gpus": 1})
    prepare_base(first)
    yield from _try_actors(recipe.model_copy(update={"model": first, "rollout": rollout}))


def _try_attached(lora: LoraSettings, settings: RolloutSettings) -> Iterator[str]:
    for url in settings.sglang.urls:
        with closing(Client(url, Keys.from_environment(), settings.sglang)) as client:
            inspect_server(client, lora, settings)
        yield f"server: {url} answers, and has the flags that this recipe needs"


def _enough_layers(model: Divisible, recipe: Recipe) -> int:
    """The fewest that have every kind of module, and that the layout can divide."""
    firsts: dict[object, int] = {}
    for name in model.shapes:
        firsts.setdefault(target_of(name.rpartition(".")[0]), layer_of(name) or 0)
    return 1 + max(*firsts.values(), model.stage_starts()[recipe.trainer.pp - 1])


def _try_actors(recipe: Recipe) -> Iterator[str]:
    from rl.startup import start_actors

    with ExitStack() as stack:
        trainer, rollouts = start_actors(stack, recipe, nearest_folder(recipe.run_dir))
        yield f"kernels: model.matmul={recipe.model.matmul} agrees with the portable path"
        yield f"trainer: on the first {recipe.model.layers} layers, every LoRA factor gets a gradient"
        if rollouts is None:
            return
        yield "engine: it applies LoRA on each target as the trainer does"
        trainer.load_first_adapter()
        rollouts.publish(trainer, "first")
        seeds = group_seeds(1, recipe.seed, "check")
        if recipe.records_teacher:
            (shown,) = rollouts.demonstrate(seeds)
            yield f"teacher: {len(shown.turns)} turns, reward {shown.reward:.3g}"
        (episode,) = rollouts.play(seeds)
        gap = trainer.gap_to_engine(episode.samples(), recipe.rollout.temperature)
        if not gap <= (limit := rollouts.gap_limit(trainer)):
            raise CheckFailed(
                f"on a played episode, the engine's log-probabilities are {gap:.2g} from the trainer's, and "
                f"rollout.max_gap allows {limit:.2g}. {likely_causes(recipe.rollout)}"
            )
        yield f"episode: {len(episode.turns)} turns, reward {episode.reward:.3g}, {gap:.1g} between trainer and engine"
