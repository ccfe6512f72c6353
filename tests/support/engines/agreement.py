"""Comparing nibble's models with a stock one."""

import torch

import nibble
from tests.support.builders import make_trainer, model_settings
from tests.support.models.oracle import logprobs_of, random_ids

IDS = random_ids(40, seed=3)


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([IDS]), use_cache=False).logits


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits_of(model), logits_of(expected), atol=1e-4, rtol=0)


def assert_library_and_trainer_match(expected, base, adapter=None, quant="auto"):
    assert_same_logits(nibble.load(base, quant, adapter), expected)
    trainer = make_trainer(model_settings(base, adapter, dtype="fp32", quant=quant))
    torch.testing.assert_close(torch.tensor(trainer.score([IDS])[0]), logprobs_of(expected, IDS), atol=1e-4, rtol=0)
