"""The method: clone the demonstrations, then improve on them with DAPO."""

from functools import partial

from rl.actors import RemoteTrainer
from rl.advantages import with_advantages
from rl.run import Run
from rl.schema import DapoSettings, SftSettings
from rl.sft_data import SftData, sft_batch
from rollout.rollouts import Rollouts
from rollout.settings import RolloutSettings
from rollout.supply import GroupSupply


def run_sft(run: Run, trainer: RemoteTrainer, data: SftData, sft: SftSettings, seed: int) -> None:
    for step in run.remaining_steps("sft"):
        with run.updating():
            with run.timing("actor_train"):
                batch = sft_batch(data.training, sft.batch_size, seed, step)
                metrics = trainer.sft_step(batch, sft.lr_at(step)).metrics()
            if data.validation and (step in (1, sft.steps) or step % sft.validate_every == 0):
                with run.timing("validation"):
                    metrics["val/loss"] = trainer.mean_loss(data.validation)
            run.record(step, metrics)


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
            run.keep_episodes(step, groups.drawn[0].episodes + groups.drawn[0].dropped)
            metrics = groups.metrics() | report.metrics() | {"rollout/engines": len(rollouts.workers)}
            run.record(step, metrics)  # The collapse guard looks at them in here.
