"""The checked sync, between a real trainer and a real engine into which faults are put."""

from functools import partial
from types import SimpleNamespace

import pytest

from policy.errors import CheckFailed
from policy.messages import Probe
from policy.settings import TARGETS
from rollout import embedded
from rollout.episodes import EpisodeSeeds
from rollout.settings import EnvSettings, RolloutSettings
from rollout.sync_check import Prover
from rollout.worker import RolloutWorker
from tests.builders import make_trainer, model_settings, whole
from tests.toy_envs import env_id


def make_pair(**keys):
    settings = model_settings(**keys)
    trainer = make_trainer(settings)
    worker = RolloutWorker(settings, EnvSettings(id=env_id("Echo")), RolloutSettings(max_tokens=2))
    return trainer, worker, lambda name: worker.receive(trainer.describe_adapter(name), trainer.adapter_shards())


@pytest.mark.parametrize("dtype", ["auto", "bf16"])
def test_an_honest_engine_proves_every_canary_and_passes_a_cold_start(dtype):
    trainer, _, sync = make_pair(dtype=dtype)
    assert not sync("cold").is_conclusive
    for target in TARGETS:
        trainer.load_canary((target,))
        assert sync(target).is_conclusive, target


def test_a_load_that_is_not_done_is_caught_however_small_the_step(monkeypatch):
    trainer, worker, sync = make_pair()
    sync("v1")
    trainer.sft_step([whole((1, 2, 3))], lr=1e-12)
    monkeypatch.setattr(worker.engine.adapter, "load_shards", lambda *args: None)
    with pytest.raises(CheckFailed, match="checksum"):
        sync("v2")
    for name in ("v1", "v2"):
        with pytest.raises(CheckFailed, match="has not proved"):
            worker.play([EpisodeSeeds(0, 0)], name)


@pytest.mark.parametrize(
    ("target", "dropped"),
    [("experts", ".experts."), ("experts", ".experts.up"), ("attention", "1.self_attn.kv_b"), ("mlp", "0.mlp.down")],
)
def test_an_engine_that_holds_a_factor_and_does_not_apply_it_is_caught(monkeypatch, target, dropped):
    def attach_some(attach, model, adapter):
        attach(
            model, SimpleNamespace(loras={name: lora for name, lora in adapter.loras.items() if dropped not in name})
        )

    monkeypatch.setattr(embedded, "attach_adapter", partial(attach_some, embedded.attach_adapter))
    trainer, _, sync = make_pair()
    trainer.load_canary((target,))
    with pytest.raises(CheckFailed, match="does not apply adapter canary"):
        sync("canary")


def test_a_tie_that_moves_one_token_of_one_probe_stops_nothing(monkeypatch):
    def score(ids, adapter):
        scores = honest(ids, adapter)
        scores[30] += 2.7 * (adapter is not None and ids in tied)
        return scores

    trainer, worker, sync = make_pair()
    version, honest = trainer.describe_adapter("v1"), worker.engine.score
    monkeypatch.setattr(worker.engine, "score", score)
    tied = [version.probe.ids]
    sync("v1")
    tied.append(version.spare_probe.ids)
    with pytest.raises(CheckFailed, match="does not apply adapter v2"):
        sync("v2")


def test_a_noisier_probe_does_not_overrule_one_that_saw_the_adapter_ignored():
    def probe(ids, noise):
        return Probe(ids, (-2.0,) * 8, (-1.85,) * 8, is_bf16=True, rounding=noise, jitter=1.0, median_rounding=noise)

    engine = SimpleNamespace(is_bf16=True, load_adapter=lambda *_: "sum", score=lambda ids, adapter: [-2.0] * 8)
    version = SimpleNamespace(name="v1", checksum="sum", probe=probe((1,), 0.02), spare_probe=probe((2,), 0.05))
    with pytest.raises(CheckFailed, match=r"off by 0.15, where 0.083 is allowed"):
        Prover(engine).load_and_prove(version, [])


def test_an_engine_with_another_base_is_caught():
    _, worker, sync = make_pair()
    worker.engine.model.lm_head.weight.mul_(1.05)
    with pytest.raises(CheckFailed, match="with no adapter"):
        sync("v1")
