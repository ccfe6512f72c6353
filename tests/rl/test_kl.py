"""The KL term's reference: the policy as DAPO began, through saves and resumes."""

import pytest
import torch

from nibble.core.errors import InputError
from nibble.policy.settings import TARGETS
from nibble.rl.loop import sft_update
from tests.support.builders import factors_of, make_trainer, model_settings, same_bits, whole
from tests.support.local import run_on
from tests.support.models.oracle import random_ids, stored_in
from tests.support.training.ranks import on_ranks

SAMPLES = [whole(random_ids(20, 0))]
KEYS = ("checkpoint.every=1", "checkpoint.keep=1", "guard.patience=null", "dapo.lr=0.02")


def scores_around_a_step(peers, folder, layout):
    trainer = make_trainer(model_settings(), peers=peers, **layout)
    trainer.load_canary(TARGETS)
    trainer.save(folder / "start")
    if peers:
        torch.distributed.barrier()
    trainer.hold_reference(folder / "start" / "adapter")
    before = trainer.forward(SAMPLES).logprobs
    sft_update(trainer, SAMPLES, 1e-2)
    trained, reference = factors_of(trainer), trainer.forward(SAMPLES, 1.0, True).logprobs
    checksums = trainer.save(folder / "later")
    assert same_bits(factors_of(trainer), trained)
    return before, reference, trainer.forward(SAMPLES).logprobs, checksums


@pytest.mark.parametrize("layout", [{}, pytest.param(dict(ranks=2, tp=2, ep=2), marks=pytest.mark.slow)])
def test_the_reference_stays_as_it_was_while_the_adapter_learns_and_is_saved(tmp_path, layout):
    arguments = tmp_path, layout
    before, reference, after, checksums = (
        on_ranks(2, scores_around_a_step, *arguments)[0] if layout else scores_around_a_step(None, *arguments)
    )
    assert (reference == before).all() and after.mean() > before.mean() + 0.01
    assert same_bits(stored_in(tmp_path / "later" / "reference"), stored_in(tmp_path / "start" / "adapter"))
    assert "reference/adapter.safetensors" in checksums


def kls_after(folder, *keys):
    with run_on(folder, *KEYS, *keys) as (_, run, train):
        train()
        return [row.get("train/kl") for row in run.rows]


def test_the_kl_starts_at_zero_and_a_resume_keeps_its_reference(tmp_path):
    straight = kls_after(tmp_path / "straight", "dapo.kl=0.1", "dapo.steps=4")
    assert straight[0] == 0 < min(straight[1:])
    kls_after(tmp_path / "resumed", "dapo.kl=0.1", "dapo.steps=2")
    assert not (tmp_path / "resumed/checkpoints/.start").exists()
    assert kls_after(tmp_path / "resumed", "dapo.kl=0.1", "dapo.steps=4") == straight


def test_it_is_never_silently_against_a_later_policy(tmp_path):
    kls_after(tmp_path, "dapo.steps=2")
    with pytest.raises(InputError, match=r"no longer has.*model\.warm_start="):
        kls_after(tmp_path, "dapo.kl=0.1", "dapo.steps=3")
