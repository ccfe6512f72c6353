"""`make accept`: the proofs on a pretrained MoE in bf16, on the real SGLang server, with jitter in its scores."""

from contextlib import closing

import pytest
from huggingface_hub import constants, snapshot_download

from nibble.core.errors import CheckFailed
from nibble.rl.recipe.loading import load_recipe
from nibble.rollout.play.groups import group_seeds
from nibble.rollout.settings import RolloutSettings
from tests.support.builders import make_trainer, model_settings
from tests.support.engines import sync_faults as faults
from tests.support.engines.sglang_servers import Proxy, users_server
from tests.support.local import LocalTrainer, local_rollouts

pytestmark = [pytest.mark.accept, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def served():
    recipe = load_recipe("granite-moe-arithmetic").model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        folder = snapshot_download(recipe.base, allow_patterns=["*.json", "*.safetensors"])
    model = model_settings(folder, quant="nvfp4", dtype="bf16", device="cpu", lora=recipe.lora)
    with users_server(model) as (server, _):
        yield model, server, LocalTrainer(make_trainer(model))


@pytest.fixture
def attached(served):
    model, server, trainer = served
    with closing(Proxy(server.url)) as proxy:
        settings = RolloutSettings(engine="sglang", max_tokens=2, sglang={"urls": [proxy.url]})
        with local_rollouts(model, settings, server.keys) as rollouts:
            yield trainer, rollouts, proxy


def publish_version(trainer, rollouts, number):
    """Each differs from the one before by about the last bit of bf16, which no score would show."""
    trainer.load_canary(("attention", "experts"), None, 0.1 * 1.01**number)
    rollouts.publish(trainer, f"v{number}")


def test_a_hundred_healthy_syncs_raise_no_alarm(attached, caplog):
    trainer, rollouts, proxy = attached
    faults.inject(proxy, faults.no_fault)
    for number in range(100):
        publish_version(trainer, rollouts, number)
    assert rollouts.workers[0].engine.reads_back and not caplog.records
    assert not rollouts.play(group_seeds(1, 0))[0].failure


@pytest.mark.parametrize("fault", faults.WRONG_TENSORS, ids=lambda fault: fault.__name__)
def test_a_wrong_sync_stops_the_run_before_an_episode_is_played(attached, fault):
    trainer, rollouts, proxy = attached
    faults.inject(proxy, fault, at="v2")
    publish_version(trainer, rollouts, 1)
    with pytest.raises(CheckFailed, match=f"adapter v2.*{faults.WRONG_TENSORS[fault]}"):
        publish_version(trainer, rollouts, 2)
    with pytest.raises(CheckFailed, match="has not proved"):
        rollouts.workers[0].play(group_seeds(1, 0), "v2")


def test_without_the_plugin_a_canary_shows_half_the_scale(attached):
    trainer, rollouts, proxy = attached
    faults.inject(proxy, faults.half_scale, has_plugin=False)
    with pytest.raises(CheckFailed, match="does not apply LoRA to gate_proj in experts"):
        rollouts.prove_targets(trainer, ("experts",))
