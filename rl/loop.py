"""The method: clone the demonstrations, then improve on them with DAPO."""

from collections.abc import Sequence
from functools import partial

from policy.messages import Sample
from rl.actors import RemoteTrainer
from rl.advantages import with_advantages
from rl.run import Run
from rl.schema import DapoSettings, SftSettings
from rl.sft_data import sft_batch
from rollout.rollouts import Rollouts
from rollout.settings import RolloutSettings
from rollout.supply import GroupSupply


def run_sft(run: Run, trainer: RemoteTrainer, samples: Sequence[Sample], sft: SftSettings, seed: int) -> None:
    for step in run.remaining_steps("sft"):
        with run.updating():
            with run.timing("actor_train"):
                report = trainer.sft_step(sft_batch(samples, sft.batch_size, seed, step), sft.lr_at(step))
            run.record(step, report.metrics())


def run_dapo(
    run: Run, trainer: RemoteTrainer, rollouts: Rollouts, dapo: DapoSettings, sampling: RolloutSettings, seed: int
) -> None:
    supply = GroupSupply(partial(rollouts.collect, dapo, seed), dapo.steps, sampling.overlap)
    rollouts.publish(trainer, run.adapter_name)
    for step in run.remaining_steps("dapo"):
        with run.timing("rollout"):
            # Dynamic sampling happens in here. With overlap, the next step's then begins.
            groups = supply.take(step, while_waiting=run.save_if_no_engine_serves)
            rollouts.make_room()
        with run.updating():
            with run.timing("actor_train"):
                report = trainer.dapo_step(with_advantages(groups.kept), dapo, sampling.temperature, step)
            with run.timing("rollout"):
                supply.wait()  # An adapter is replaced only after its last episode.
            with run.timing("sync"):
                rollouts.publish(trainer, f"dapo-{step}")  # Returns once every engine that serves has proved it.
            run.folder.write_episodes(f"dapo-{step:06d}", groups.drawn[0].episodes + groups.drawn[0].dropped)
            metrics = groups.metrics() | report.metrics() | {"rollout/engines": len(rollouts.workers)}
            run.record(step, metrics)  # The collapse guard looks at them in here.
