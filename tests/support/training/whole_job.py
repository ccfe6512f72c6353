"""nibble's main job in small, with no Ray and no network: SFT, DAPO with routing replay, syncs, a save and a restore.

It runs on whatever device this process has: a real GPU in `test_gpu_training.py`, a pretended one in CI.
"""

from contextlib import closing

import pytest

from nibble.policy.chat.settings import ChatSettings
from nibble.policy.settings import TARGETS
from nibble.rl.advantages import with_advantages
from nibble.rl.loop import dapo_update, sft_update
from nibble.rl.watch.pass_metrics import GAP
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.fleet.worker import RolloutWorker
from nibble.rollout.play.episodes import EpisodeSeeds
from nibble.rollout.settings import EnvSettings, GroupSettings, RolloutSettings
from nibble.trainer.settings import DapoUpdateSettings, StageSettings
from tests.support.paid_env import PAID

TOKEN_BUDGET = 64  # So that a step has several packs.

# With these, prompts share a prefix and are longer than the testbed's `index_topk`.
_CHAT = ChatSettings(system="Say the word back to me.")
_ROLLOUT = RolloutSettings(max_tokens=2, history="all", routing_replay=True)
_GROUPS = GroupSettings(groups=2, group_size=3)
_DAPO = DapoUpdateSettings(lr=1e-4, minibatches=2, entropy=0.01)


class _Replica(RolloutWorker):
    name = "the embedded engine"


class _Sender:
    """A trainer that hands its adapter over in this process."""

    def __init__(self, trainer):
        self._trainer = trainer

    def __getattr__(self, method):
        return getattr(self._trainer, method)

    def put_adapter(self, name):
        return self.describe_adapter(name), list(self.adapter_shards())


def run_whole_job(trainer, model, folder, proved=TARGETS):
    """Fails unless each part does its work. The start-up proof, the slowest part, covers the targets `proved`."""
    trainer = _Sender(trainer)
    worker = _Replica(model, EnvSettings(id=PAID), _ROLLOUT, TOKEN_BUDGET, chat=_CHAT)
    with closing(Rollouts(lambda index: worker, _ROLLOUT)) as rollouts:
        trainer.load_canary(TARGETS)
        trainer.check_gradients()
        if proved:
            rollouts.prove_targets(trainer, proved)
        trainer.load_first_adapter()

        trainer.start_stage(StageSettings())
        episodes = rollouts.demonstrate([EpisodeSeeds(seed, seed) for seed in range(2)])
        lessons = [sample for episode in episodes for sample in episode.samples()]
        losses = [sft_update(trainer, lessons, 1e-3)["train/loss"] for _ in range(2)]
        assert losses[1] < losses[0]

        trainer.start_stage(_DAPO)
        rollouts.publish(trainer, "sft")
        samples = with_advantages(rollouts.collect(_GROUPS, 0, 1).kept)
        report = dapo_update(trainer, samples, _DAPO, _ROLLOUT.temperature, 1)
        assert report["train/grad_norm"] > 0
        assert report[GAP] < (1e-3 if model.dtype == "fp32" else 0.3)  # Rounding changes which keys are chosen.
        assert report["train/routing_disagreement"] < 0.1

        saved = trainer.describe_adapter("saved").checksum
        trainer.save(folder)
        went_on = sft_update(trainer, lessons, 1e-3)
        assert trainer.describe_adapter("went on").checksum != saved
        trainer.restore(folder, _DAPO)
        assert trainer.describe_adapter("restored").checksum == saved
        rollouts.publish(trainer, "dapo-1")
        resumed = sft_update(trainer, lessons, 1e-3)
        assert resumed["train/loss"] == went_on["train/loss"]  # A forward pass repeats exactly.
        assert resumed["adapter/b_norm"] == pytest.approx(
            went_on["adapter/b_norm"], rel=1e-3
        )  # So Adam's moments have come back too.
        trainer.release_memory()
