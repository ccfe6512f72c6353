"""`nibble check`: trying on a base's first layers what could otherwise fail after the long load."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import cast

from nibble.core.errors import CheckFailed
from nibble.core.progress import log
from nibble.policy.base.prepare import prepare_base
from nibble.policy.base.source import find_description, find_source, find_tokenizer, is_at_hand
from nibble.policy.chat.template import ChatTemplate
from nibble.policy.cuts import shape_of, whole
from nibble.policy.lora.warm_start import check_adapter
from nibble.policy.models.targets import any_target_of, target_of
from nibble.policy.names import layer_of
from nibble.policy.settings import LoraSettings, ModelChoice, Target
from nibble.rl.commands.marked_episode import marked
from nibble.rl.data.sft_data import read_sft_data
from nibble.rl.plan.machine import machine_for
from nibble.rl.plan.outline import outline_of
from nibble.rl.plan.planner import check_fits
from nibble.rl.recipe.job import Job
from nibble.rl.recipe.teacher import about_the_teacher
from nibble.rl.store.run_folder import nearest_folder
from nibble.rl.watch.pass_metrics import GAP, engine_metrics
from nibble.rollout.engines.sglang.client import Client, Keys
from nibble.rollout.engines.sglang.inspection import inspect_server
from nibble.rollout.engines.sglang.server import find_python
from nibble.rollout.fleet.agreement import likely_causes
from nibble.rollout.play.drops import EnvironmentFailed
from nibble.rollout.play.episodes import undropped
from nibble.rollout.play.groups import group_seeds
from nibble.rollout.settings import RolloutSettings
from nibble.trainer.parallel.layout import ModelGeometry
from nibble.trainer.user_loss import UserLoss

_TASKS, _EACH = 2, 2


def run_checks(job: Job) -> Iterator[str]:
    """Gives a line for each check that passes, and raises at the first that does not."""
    import torch

    from nibble.policy.base.checkpoint import Base
    from nibble.policy.lora.adapter import Adapter

    recipe, model = job.recipe, job.model
    check_fits(job)
    yield f"recipe: valid, and {recipe.trainer.layout} is possible"
    if recipe.dapo and recipe.dapo.has_own_loss:
        UserLoss(recipe.dapo.loss).check()
        yield f"loss: {recipe.dapo.loss} gives each token a finite value, with a gradient"

    outline = outline_of(model, on_gpu=False)
    layers = find_description(model.base, model.layers).fewest_layers(_enough_layers(outline.model, recipe.trainer.pp))
    first = model.changed(layers=layers, adapter=None)
    source = find_source(first.base, first.layers)
    if is_at_hand(source, model.layers):
        count = len(Base(find_source(model.base, model.layers)).source.tensor_names)
        yield f"checkpoint: the names, shapes and types of all {count:,} tensors match its config"
        check_adapter(model)
        if model.adapter:
            yield f"warm start: {model.adapter} is whole, and fits the base"
    else:
        yield f"checkpoint: not downloaded, so only its first {first.layers} layers are checked, and no warm start"

    Adapter.of(Base(source), first, torch.float32, "meta")  # Refuses a target that matches nothing.
    counts = dict.fromkeys(first.lora.targets, 0)
    for name, cut in outline.factors({name: whole(shape) for name, shape in outline.model.shapes.items()}).items():
        counts[cast(Target, any_target_of(name.rsplit(".", 2)[0]))] += math.prod(shape_of(cut))
    yield f"LoRA: {sum(counts.values()):,} parameters: " + ", ".join(f"{n:,} on {kind}" for kind, n in counts.items())
    if (sft := recipe.sft) and sft.steps and sft.data:
        data = read_sft_data(sft.data, source.folder, recipe.trainer.token_budget, recipe.chat, sft.validation)
        rows = [*data.training, *data.validation]
        yield f"SFT data: {len(rows):,} samples, of up to {max(len(row.ids) for row in rows):,} tokens"
    if recipe.dapo and (teacher := job.teacher):
        fits = bool(teacher.adapter) and is_at_hand(find_source(teacher.base, 1), teacher.layers)
        check_teacher(job, with_adapter=fits)
        found = "has the policy's tokenizer" + ", and its adapter fits its base" * fits
        yield f"distillation: the teacher {found}. It is not loaded here"
        recipe = recipe.changed(dapo=recipe.dapo.changed(teacher=None))  # Its first layers would show nothing.
    rollout = recipe.rollout
    if recipe.plays:
        check_engine(first, rollout, recipe.plan.gpu, recipe.trainer.token_budget)
    if recipe.plays and rollout.attaches_servers:
        yield from _try_attached(first.lora, rollout)
        log.warning("your servers hold every layer, so the embedded engine stands in for them from here on")
        rollout = rollout.changed(engine="embedded", gpus=1)
    prepare_base(first)
    yield from _try_actors(Job(recipe.changed(rollout=rollout.changed(replicas=1)), first))


def check_engine(model: ModelChoice, rollout: RolloutSettings, gpu: str | float | None, longest: int) -> None:
    """What can be known about the recipe's engine before anything is launched."""
    if rollout.kind.check:
        rollout.kind.check(model, rollout, machine_for(gpu, model.device).on_gpu, longest)
    if rollout.launches_servers and not os.environ.get("RAY_ADDRESS"):  # On a cluster, each actor looks.
        find_python(rollout.sglang.python)


def check_teacher(job: Job, with_adapter: bool = True) -> None:
    """Its tokenizer was compared when the job was made."""
    if job.teacher:
        with about_the_teacher():
            if engines := job.recipe.teacher_engines:
                check_engine(job.teacher, engines, job.recipe.plan.gpu, job.recipe.trainer.token_budget)
            if with_adapter:
                check_adapter(job.teacher)


def _try_attached(lora: LoraSettings, settings: RolloutSettings) -> Iterator[str]:
    for url in settings.sglang.urls:
        with closing(Client(url, Keys.from_environment(), settings.sglang)) as client:
            inspect_server(client, lora, settings)
        yield f"server: {url} answers, and has the flags that this recipe needs"


def _enough_layers(model: ModelGeometry, stages: int) -> int:
    """The fewest that have every kind of module, and that the layout can divide."""
    firsts: dict[object, int] = {}
    for name in model.shapes:
        firsts.setdefault(target_of(name.rpartition(".")[0]), layer_of(name) or 0)
    mixers = model.anatomy.mixers
    return 1 + max(*firsts.values(), *map(mixers.index, mixers), model.anatomy.stage_starts[stages - 1])


def _try_actors(job: Job) -> Iterator[str]:
    from nibble.rl.cluster.startup import start_actors

    recipe = job.recipe
    with ExitStack() as stack:
        trainer, rollouts, _ = start_actors(stack, job, nearest_folder(recipe.run_dir))
        yield f"kernels: model.matmul={recipe.model.matmul} agrees with the portable path"
        yield f"trainer: on the first {job.model.layers} layers, every LoRA factor gets a gradient"
        if rollouts is None:
            return
        yield "engine: it applies LoRA on each target as the trainer does"
        trainer.load_first_adapter()
        rollouts.publish(trainer, "first")
        if recipe.records_teacher:
            (shown,) = rollouts.demonstrate(group_seeds(1, recipe.seed, "check"))
            yield f"teacher: {len(shown.turns)} turns, reward {shown.reward:.3g}"
        seeds = [one for number in range(_TASKS) for one in group_seeds(_EACH, recipe.seed, "check", number)]
        try:
            episodes = undropped(rollouts.play(seeds, "the check"))
        except EnvironmentFailed as error:
            raise EnvironmentFailed(
                f"{error}\nThe replies were from only {job.model.layers} layers, and may be nonsense. "
                "If that is what your code raised on, have it give such a reply a low reward"
            ) from None
        samples = [sample for episode in episodes for sample in episode.samples()]
        gap = engine_metrics([trainer.forward(samples, recipe.rollout.temperature)], samples)[GAP]
        if not gap <= (limit := rollouts.gap_limit(trainer)):
            raise CheckFailed(
                f"on played episodes, the engine's log-probabilities are {gap:.2g} from the trainer's, and "
                f"rollout.max_gap allows {limit:.2g}. {likely_causes(recipe.rollout)}"
            )
        played = ", ".join(f"{len(one.turns)} turns for {one.reward:.3g}" for one in episodes)
        yield f"episodes: {played}, and {gap:.1g} between trainer and engine"
        decode = ChatTemplate(find_tokenizer(job.model.base), recipe.chat).codec.decode
        longest = max(episodes, key=lambda episode: len(episode.turns))
        cut = f". The replies are from only {job.model.layers} layers, and may be nonsense"
        yield f"samples: one episode, as the trainer gets it{cut}\n{marked(longest.samples(), decode)}"
