"""The method: clone the demonstrations, then improve on them with DAPO."""

import math
import random
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np

from nibble.core.errors import Collapsed
from nibble.core.messages import Sample, by_episode, check_routed_alike
from nibble.core.seeds import derive_seed
from nibble.rl.advantages import truncated_share, with_advantages
from nibble.rl.data.sft_data import SftData, sft_batch
from nibble.rl.distillation import by_sample, in_parts, with_teacher
from nibble.rl.recipe.schema import DapoSettings, SftSettings
from nibble.rl.run import Run, SyncingTrainer
from nibble.rl.watch.pass_metrics import engine_metrics, update_metrics
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.fleet.supply import GroupSupply
from nibble.rollout.play.epochs import TaskOrder
from nibble.rollout.settings import RolloutSettings
from nibble.trainer.interface import PassResult, TrainerApi
from nibble.trainer.losses import loss_of
from nibble.trainer.objectives import cross_entropy
from nibble.trainer.settings import DapoUpdateSettings

LONG_PROMPT = 32  # Tokens. Shorter ones save too little to be worth a less even mix of tasks.


def run_sft(run: Run, trainer: TrainerApi, data: SftData, sft: SftSettings, seed: int) -> None:
    journal, evaluator, checkpoints = run.journal, run.evaluator, run.checkpoints
    for step in run.steps("sft"):
        is_last = step == sft.steps
        with checkpoints.updating():
            with journal.timing("actor_train"):
                metrics = sft_update(trainer, sft_batch(data.training, sft.batch_size, seed, step), sft.lr_at(step))
            if data.validation and (step == 1 or is_last or step % sft.validate_every == 0):
                with journal.timing("validation"):
                    metrics["val/loss"] = -float(trainer.forward(data.validation).logprobs.mean())

            with journal.line("sft", step, metrics) as row:
                if evaluator and is_last:
                    evaluator.run(row, is_last)
            checkpoints.save_if_due(row, is_last)
            journal.show(sft.steps, is_last)


def sft_update(trainer: TrainerApi, batch: Sequence[Sample], lr: float) -> dict[str, float]:
    result = trainer.forward_backward(batch, cross_entropy)
    return update_metrics([result], [_optim_step(trainer, result, lr)], lr) | trainer.adapter_norms()


def run_dapo(
    run: Run, trainer: SyncingTrainer, rollouts: Rollouts, dapo: DapoSettings, sampling: RolloutSettings, seed: int
) -> None:
    journal, evaluator, checkpoints, guard, ending = run.journal, run.evaluator, run.checkpoints, run.guard, run.ending
    rollouts.publish(trainer, journal.adapter_name)
    order = TaskOrder.following(checkpoints.task_order, seed, rollouts.traits().task_count)
    supply = GroupSupply(partial(rollouts.collect, dapo.grouping, seed), dapo.steps, sampling.overlap, order)
    for step in run.steps("dapo"):
        with journal.timing("rollout"):
            # Dynamic sampling happens in here. With overlap, the next step's then begins.
            groups = supply.take(step, while_waiting=run.save_if_no_engine_serves)
            rollouts.make_room()
        samples = with_advantages(groups.kept, dapo.loss != "dr_grpo", dapo.mask_truncated, dapo.discount)
        if dapo.teacher:
            with journal.timing("teacher"):
                samples = with_teacher(samples, trainer, run.teacher, sampling.temperature, dapo.minibatches)

        with checkpoints.updating():
            checkpoints.task_order = groups.next_order
            with journal.timing("actor_train"):
                metrics = dapo_update(trainer, samples, dapo, sampling.temperature, step, seed, sampling.max_tokens)
                if dapo.mask_truncated:
                    metrics["train/masked_truncated"] = truncated_share(groups.kept)
            with journal.timing("rollout"):
                supply.wait()  # An adapter is replaced only after its last episode.
            with journal.timing("sync"):
                rollouts.publish(trainer, f"dapo-{step}")  # Returns once every engine that serves has proved it.
            journal.keep_episodes(step, groups)

            metrics = groups.metrics() | metrics | {"rollout/engines": len(rollouts.workers)}
            with journal.line("dapo", step, metrics) as row:  # It is written even if the guard raises.
                guard.judge(row, rollouts.gap_limit(trainer))
                ending.confirm_target(row, rollouts)
                if evaluator and (ending.is_last(row) or evaluator.is_due(step)):
                    guard.judge_evaluation(evaluator.run(row, ending.is_last(row)), row)
                is_last = ending.is_last(row)  # A run that looked finished goes on if its evaluation fell.
            ending.check_target_is_reported(row)
            checkpoints.save_if_due(row, is_last)
            journal.show(dapo.steps, is_last)
        if is_last:
            return


def dapo_update(
    trainer: TrainerApi,
    samples: Sequence[Sample],
    dapo: DapoUpdateSettings,
    temperature: float,
    step: int,
    seed: int = 0,
    max_tokens: int = 1,
) -> dict[str, float]:
    """An update for each minibatch. With no samples there is none, as momentum would still move the adapter."""
    lr, loss = dapo.lr_at(step), loss_of(dapo, max_tokens)
    if not samples:
        return update_metrics([], [], lr) | {"train/pg_clipfrac": 0.0} | trainer.adapter_norms()
    check_routed_alike(samples)
    places = _minibatches(samples, dapo, derive_seed(seed, "minibatches", step))
    batches = [[samples[place] for place in own] for own in places]

    # The first minibatch reuses its own pass for the old log-probabilities. The others need an extra pass.
    later = trainer.forward(list(chain(*batches[1:])), temperature)
    olds = [None, *_split(later, batches[1:])]
    references: list[np.ndarray | None] = [None] * len(batches)
    if dapo.kl:
        forward = partial(trainer.forward, temperature=temperature, as_reference=True)
        scores = by_sample(in_parts(forward, samples, len(batches)), samples)
        references = [np.concatenate([scores[place] for place in own]) for own in places]
    results, norms = [], []
    for batch, old, reference in zip(batches, olds, references, strict=True):
        results.append(trainer.forward_backward(batch, loss, temperature, old, bool(dapo.entropy), reference))
        norms.append(_optim_step(trainer, results[-1], lr))
    before_any_update = engine_metrics([results[0], later], list(chain(*batches)))
    return update_metrics(results, norms, lr) | trainer.adapter_norms() | before_any_update


def _minibatches(samples: Sequence[Sample], dapo: DapoUpdateSettings, seed: int) -> list[list[int]]:
    """Their samples' places. DAPO's own loss knows no episodes. For any other, an episode's samples stay together."""
    units = [[place] for place in range(len(samples))] if dapo.loss == "dapo" else by_episode(samples)
    random.Random(seed).shuffle(units)
    shares = [units[first :: dapo.minibatches] for first in range(min(dapo.minibatches, len(units)))]
    # Those with the same long prompt become neighbours, as a minibatch computes it once.
    families: dict[object, list[list[int]]] = {}
    for unit in chain(*shares):
        prompt = (first := samples[unit[0]]).ids[: first.targets[0]]
        families.setdefault(prompt if len(prompt) >= LONG_PROMPT else unit[0], []).append(unit)
    in_order = chain(*families.values())
    return [list(chain(*islice(in_order, len(share)))) for share in shares]


def _split(result: PassResult, batches: Sequence[Sequence[Sample]]) -> list[Any]:
    ends = accumulate(sum(len(sample.targets) for sample in batch) for batch in batches)
    return np.split(result.logprobs, list(ends))[:-1]


def _optim_step(trainer: TrainerApi, result: PassResult, lr: float) -> float:
    if not math.isfinite(loss := result.means["loss"]):  # Its gradient can be finite even so.
        raise Collapsed(f"the loss is not finite ({loss}), and the update was not applied: lower the stage's lr")
    return trainer.optim_step(lr)
