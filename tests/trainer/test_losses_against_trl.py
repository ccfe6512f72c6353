"""Each loss against TRL's own `_compute_loss` on PEFT's model: off-policy, with ragged episodes that branch."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from nibble.core.messages import Sample
from nibble.policy.lora.files import read_adapter
from nibble.trainer.losses import loss_of
from nibble.trainer.settings import DapoUpdateSettings
from tests.support.builders import gathered, make_trainer
from tests.support.models.oracle import random_ids
from tests.support.models.stock_models import make_stock, with_peft
from tests.support.training.ranks import on_ranks
from tests.trainer.test_architectures import stored

TEMPERATURE, MAX_TOKENS, PROMPT = 0.8, 24, 6
ADVANTAGES = (1.3, -0.7, 0.4, -1.1, 0.9)
# Each sample's episode and length. Two episodes have two, which lie apart, and are never in one small pack.
SHAPES = ((0, 30), (1, 9), (2, 7), (3, 21), (0, 19), (4, 12), (3, 26))
# How far each episode's log-ratios are from 0. GSPO clips the first and the fourth.
DRIFTS = (0.05, 0.1, -0.2, -0.1, 0.0002)
OWN_LOSS = """
import torch

def loss(tokens):
    log_ratio = tokens.logprobs - tokens.old_logprobs
    sizes = torch.bincount(tokens.episode)
    ratio = (torch.zeros(len(sizes)).index_add(0, tokens.episode, log_ratio) / sizes).exp()[tokens.episode]
    gain = torch.minimum(ratio * tokens.advantages, ratio.clamp(1 - 3e-4, 1 + 4e-4) * tokens.advantages)
    return -gain * sizes.float().mean() / sizes[tokens.episode]
"""
GSPO = dict(loss_type="grpo", importance_sampling_level="sequence", epsilon_low=3e-4, epsilon_high=4e-4)
MASKED = dict(vllm_importance_sampling_mode="token_mask", vllm_importance_sampling_clip_min=0.5)
CASES = {  # Our keys, and TRL's.
    "dapo": ({}, dict(loss_type="dapo", epsilon_high=0.28, delta=10.0)),
    "grpo": ({"loss": "grpo"}, dict(loss_type="grpo")),
    "dr_grpo": ({"loss": "dr_grpo"}, dict(loss_type="dr_grpo")),
    "gspo": ({"loss": "gspo"}, GSPO),
    "cispo": ({"loss": "cispo"}, dict(loss_type="cispo", epsilon_high=5.0)),
    "sapo": ({"loss": "sapo"}, dict(loss_type="sapo")),
    "masked": ({"importance": "mask"}, dict(loss_type="dapo", epsilon_high=0.28, delta=10.0) | MASKED),
    "kl": ({"loss": "grpo", "kl": 0.3}, dict(loss_type="grpo", beta=0.3)),
    "gspo-kl-entropy": ({"loss": "gspo", "kl": 0.3, "entropy": 0.1}, GSPO | dict(beta=0.3, entropy_coef=0.1)),
    "own": ({"loss": "own.py:loss"}, GSPO | dict(use_vllm=False)),
}


def scores_of(model):
    """Each sample's log-probabilities and entropies."""
    found = []
    for ids in (torch.tensor(random_ids(length, length)) for _, length in SHAPES):
        logits = model(ids[None], use_cache=False).logits[0, PROMPT - 1 : -1] / TEMPERATURE
        words = torch.distributions.Categorical(logits=logits)
        found.append((words.log_prob(ids[PROMPT:]), words.entropy()))
    return zip(*found, strict=True)


def as_rows(by_sample):
    """TRL has one row for each episode."""
    episodes = [[x for x, (at, _) in zip(by_sample, SHAPES, strict=True) if at == n] for n in range(len(ADVANTAGES))]
    return pad_sequence(list(map(torch.cat, episodes)), batch_first=True)


def trl_loss(model, old, engine, reference, keys):
    logprobs, entropies = map(as_rows, scores_of(model))
    mask, empty = as_rows([torch.ones(len(x)) for x in old]), torch.zeros(len(ADVANTAGES), 0)
    args = SimpleNamespace(use_bias_correction_kl=False, steps_per_generation=1, delta=keys.get("delta"))
    args.sapo_temperature_pos, args.sapo_temperature_neg = (
        GRPOConfig.sapo_temperature_pos,
        GRPOConfig.sapo_temperature_neg,
    )
    defaults = dict(
        epsilon_low=0.2,
        epsilon_high=0.2,
        beta=0.0,
        importance_sampling_level="token",
        use_vllm=True,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_min=None,
        vllm_importance_sampling_clip_max=2.0,
        max_completion_length=MAX_TOKENS,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        aux_loss_enabled=False,
        use_adaptive_entropy=False,
        current_gradient_accumulation_steps=1,
        _entropy_bonus_enabled="entropy_coef" in keys,
    )
    trainer = SimpleNamespace(
        **defaults | keys,
        args=args,
        model=SimpleNamespace(training=True),
        accelerator=SimpleNamespace(
            num_processes=1, device="cpu", sync_gradients=False, gather=lambda x: x, reduce=lambda x, **_: x
        ),
        _metrics={"train": defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *args, **keys: (logprobs, entropies, None),
    )
    inputs = dict(prompt_ids=empty, prompt_mask=empty, completion_ids=mask, completion_mask=mask)
    inputs |= dict(advantages=torch.tensor(ADVANTAGES), num_items_in_batch=mask.sum(), old_per_token_logps=as_rows(old))
    inputs |= dict(sampling_per_token_logps=as_rows(engine), ref_per_token_logps=as_rows(reference))
    return GRPOTrainer._compute_loss(trainer, model, inputs), trainer._metrics["train"]


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    """The settings, what a pass is given, and by case our keys and what TRL found."""
    folder, stock = tmp_path_factory.mktemp("losses"), make_stock("llama")
    peft, generator = with_peft(stock), torch.Generator().manual_seed(0)
    (folder / "own.py").write_text(OWN_LOSS)
    with torch.no_grad():
        now, reference = (next(scores_of(model)) for model in (peft, stock))
    noises = [torch.randn(len(x), generator=generator) for x in now]
    old = [x - DRIFTS[at] - noise + noise.mean() for x, noise, (at, _) in zip(now, noises, SHAPES, strict=True)]
    engine = [x + 0.6 * torch.randn(len(x), generator=generator) for x in old]
    samples = [
        Sample(random_ids(n, n), tuple(range(PROMPT, n)), tuple(x.tolist()), ADVANTAGES[at], episode=70 + at)
        for (at, n), x in zip(SHAPES, engine, strict=True)
    ]
    factors, expected = {name: factor for name, factor in peft.named_parameters() if factor.requires_grad}, {}
    for name, (ours, theirs) in CASES.items():
        loss, metrics = trl_loss(peft, old, engine, reference, theirs)
        gradients = dict(zip(factors, torch.autograd.grad(loss, list(factors.values())), strict=True))
        peft.save_pretrained(folder / name, state_dict=gradients, save_embedding_layers=False)
        ours = ours | ({"loss": f"{folder}/{ours['loss']}"} if name == "own" else {})
        expected[name] = DapoUpdateSettings(**ours), loss.item(), metrics, dict(read_adapter(folder / name))
    return stored(folder, stock, peft), (samples, *(np.concatenate(x) for x in (old, reference))), expected


def outcomes(peers, settings, given, cases, token_budget, layout):
    trainer, (samples, old, reference), found = make_trainer(settings, token_budget, peers=peers, **layout), given, []
    for dapo in cases:
        loss = loss_of(dapo, MAX_TOKENS)
        result = trainer.forward_backward(samples, loss, TEMPERATURE, old, bool(dapo.entropy), reference)
        found.append((result.means, gathered(trainer, "gradient")))
    return found


def check(found, expected):
    (means, gradients), (dapo, loss, metrics, expected_gradients) = found, expected
    assert means["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6), dapo.loss
    names = {
        "entropy": "entropy",
        "kl": "kl",
        "importance_clipfrac": "sampling/frac_modified_importance_sampling_ratio",
    }
    for ours, theirs in names.items():
        assert ([means[ours]] if ours in means else []) == pytest.approx(metrics[theirs], rel=1e-4), ours
    assert gradients.keys() == expected_gradients.keys()
    for name, right in expected_gradients.items():
        assert (gradients[name] - right).norm() < 1e-4 * right.norm(), (dapo.loss, name)


@pytest.mark.parametrize("token_budget", [1000, 31], ids=["one micro-batch", "several"])
@pytest.mark.parametrize("name", CASES)
def test_value_gradient_and_metrics_are_trls(batch, name, token_budget):
    settings, given, expected = batch
    (found,) = outcomes(None, settings, given, [expected[name][0]], token_budget, {})
    check(found, expected[name])
    assert name in ("sapo", "own") or 0 < found[0]["pg_clipfrac"] < 1


def on_each_layout(peers, *arguments):
    return [outcomes(peers, *arguments, 31, {"ranks": 2} | layout) for layout in ({}, {"pp": 2}, {"tp": 2})]


@pytest.mark.slow
def test_two_ranks_agree(batch):
    settings, given, expected = batch
    for layout in on_ranks(2, on_each_layout, settings, given, [case[0] for case in expected.values()])[0]:
        for found, right in zip(layout, expected.values(), strict=True):
            check(found, right)
