"""The trainer and the engine on a GPU, over NCCL, against stock PEFT on the CPU."""

import pytest
import torch

from nibble.rl.loop import sft_update
from nibble.trainer.settings import StageSettings
from tests.support.builders import (
    engine_like,
    make_trainer,
    model_settings,
    same_bits,
    state_of,
    whole,
)
from tests.support.models.oracle import logprobs_of, random_ids
from tests.support.models.stock_models import KINDS, make_stock, with_peft
from tests.support.training.whole_job import TOKEN_BUDGET, run_whole_job
from tests.trainer.test_architectures import stored

pytestmark = pytest.mark.gpu

IDS = random_ids(60, seed=0)


@pytest.mark.parametrize(("dtype", "gap"), [("fp32", 1e-4), ("auto", 0.1)])
def test_log_probabilities_match_peft(oracle, dtype, gap):
    settings = model_settings(oracle.base, oracle.adapter, dtype=dtype)
    trainer = make_trainer(settings)
    assert all(parameter.is_cuda for parameter in trainer.model.parameters())
    for scored in (trainer.score([IDS])[0], engine_like(trainer, settings).score(IDS, "v1")):
        # In bf16, a few tokens get other keys or experts, and they would decide a mean.
        assert (torch.tensor(scored) - logprobs_of(oracle.peft, IDS)).abs().median() < gap


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_matches_peft_in_bf16(tmp_path, kind):
    stock = make_stock(kind)
    settings = stored(tmp_path, stock, peft := with_peft(stock), dtype="auto")
    trainer = make_trainer(settings, recompute=True)
    trainer.check_packing()
    trainer.check_gradients()
    for scored in (trainer.score([IDS])[0], engine_like(trainer, settings).score(IDS, "v1")):
        assert (torch.tensor(scored) - logprobs_of(peft, IDS)).abs().median() < 0.1


@pytest.mark.parametrize(
    ("dtype", "quant", "experts"),
    [("auto", "nvfp4", "shared_outer"), ("auto", "nf4", "per_expert"), ("fp32", "nvfp4", "per_expert")],
)
def test_the_whole_job(tmp_path, dtype, quant, experts):
    settings = model_settings(dtype=dtype, quant=quant, lora={"experts": experts})
    run_whole_job(make_trainer(settings, TOKEN_BUDGET, recompute=True), settings, tmp_path)


def test_it_learns_in_bf16_and_another_trainer_resumes_with_the_same_bits(tmp_path):
    trainer, resumed = make_trainer(model_settings(), recompute=True), make_trainer(model_settings())
    losses = [sft_update(trainer, [whole(IDS)], lr=3e-3)["train/loss"] for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    trainer.save(tmp_path)
    resumed.restore(tmp_path, StageSettings())
    assert same_bits(state_of(resumed), state_of(trainer))


def test_a_gpus_figures_hold_the_models_weights():
    trainer = make_trainer(model_settings())
    sft_update(trainer, [whole((1, 2, 3))], lr=1e-3)
    used, weights = trainer.gpu_usage(), sum(parameter.nbytes for parameter in trainer.model.parameters())
    assert weights < used.tensor_bytes <= used.reserved_bytes and used.other_bytes > 0
