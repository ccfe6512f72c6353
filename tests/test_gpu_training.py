"""The trainer and the engine on a GPU, over NCCL, against stock PEFT on the CPU."""

import pytest
import torch

from policy.settings import TARGETS
from rollout.sync_check import Prover
from tests.builders import engine_like, make_trainer, model_settings, same_bits, state_of, whole
from tests.oracle import logprobs_of, random_ids
from trainer.settings import StageSettings

pytestmark = pytest.mark.gpu

IDS = random_ids(60, seed=0)


@pytest.mark.parametrize(("dtype", "gap"), [("fp32", 1e-4), ("auto", 0.1)])
def test_log_probabilities_match_peft(oracle, dtype, gap):
    settings = model_settings(oracle.base, oracle.adapter, dtype=dtype)
    trainer = make_trainer(settings)
    assert all(parameter.is_cuda for parameter in trainer.model.parameters())
    for scored in (trainer.score([IDS])[0], engine_like(trainer, settings).score(IDS, "v1")):
        assert (torch.tensor(scored) - logprobs_of(oracle.peft, IDS)).abs().mean() < gap


@pytest.mark.parametrize("experts", ["per_expert", "shared_outer"])
def test_it_learns_syncs_saves_and_resumes_in_bf16(tmp_path, experts):
    settings = model_settings(lora={"experts": experts})
    trainer, resumed = make_trainer(settings, recompute=True), make_trainer(settings)
    trainer.load_canary(TARGETS)
    trainer.check_gradients()
    trainer.load_first_adapter()
    losses = [trainer.sft_step([whole(IDS)], lr=3e-3).loss for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    engine = engine_like(trainer, settings)
    assert Prover(engine).load_and_prove(trainer.describe_adapter("v2"), trainer.adapter_shards()).is_conclusive
    trainer.save(tmp_path)
    resumed.restore(tmp_path, StageSettings())
    assert same_bits(state_of(resumed), state_of(trainer))
