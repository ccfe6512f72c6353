"""The fleet closes a replica whose engine has died, while its other episodes may be in the environment's hands."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nibble.rollout.engines.interface import EngineDown
from nibble.rollout.play.groups import group_seeds
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.support.builders import make_trainer, model_settings
from tests.support.local import LocalTrainer, local_rollouts
from tests.support.toy_envs import env_id


@pytest.mark.timeout(120)
def test_an_episode_of_a_closed_replica_is_lost_with_the_engine_and_not_blamed_on_the_environment(tmp_path):
    model, log, seeds = model_settings(), tmp_path / "log", group_seeds(1, 0)
    env = EnvSettings(id=env_id("Scripted"), args={"script": {seeds[0].env: "step hangs"}, "log": str(log)})
    with local_rollouts(model, RolloutSettings(max_tokens=1), env=env) as rollouts, ThreadPoolExecutor() as threads:
        rollouts.publish(LocalTrainer(make_trainer(model)), "v1")
        (worker,) = rollouts.workers
        playing = threads.submit(worker.play, seeds, "v1")
        while "step" not in log.read_text() and not playing.done():
            time.sleep(0.05)
        worker.close()
        with pytest.raises(EngineDown, match="closed in mid-episode"):
            playing.result()
