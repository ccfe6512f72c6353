"""A loss of the user's, and the keys that choose a loss."""

from pathlib import Path

import pytest
from pydantic import ValidationError

import nibble
from nibble.core.errors import InputError
from nibble.core.messages import Sample
from nibble.rl.loop import dapo_update
from nibble.trainer.settings import DapoUpdateSettings
from nibble.trainer.user_loss import UserLoss
from tests.support.builders import factors_of, make_trainer, model_settings, same_bits

SAMPLES = [Sample((1, 2, 3 + n, 4), (2, 3), (-5.0, -5.0), n - 1.5, episode=n // 2) for n in range(4)]


def written(body):
    Path("own.py").write_text(f"import torch\n\ndef loss(tokens):\n    {body}\n")
    return f"{Path('own.py').absolute()}:loss"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return -(tokens.advantages * tokens.logprobs).mean()", r"shape \[\] for 13 tokens.*nibble takes the mean"),
        ("return tokens.advantages[:, None] * tokens.logprobs", r"shape \[13, 13\]"),
        ("return {'loss': -tokens.logprobs}", "returned a dict"),
        ("return -tokens.advantages * tokens.old_logprobs", "no gradient"),
        ("return 0 * tokens.logprobs", "gradient of zero"),
        ("return tokens.logprobs / tokens.advantages", "a value of -inf for a token with .*advantages 0"),
        ("return (tokens.logprobs - tokens.old_logprobs).square().sqrt()", "a gradient of nan"),
        ("return tokens.log_probs", r"(?s)own\.py, line 3.*AttributeError.*log_probs"),
    ],
)
def test_a_faulty_loss_is_refused_before_anything_is_loaded(body, message):
    with pytest.raises(InputError, match=message):
        nibble.train("mario-tiny", f"dapo.loss={written(body)}", "run_dir=run")
    assert not Path("run").exists()


def test_a_nan_that_shows_only_later_stops_the_step_before_its_update():
    name = written("return -tokens.logprobs * (tokens.advantages + 1).sqrt()")
    UserLoss(name).check()
    before = factors_of(trainer := make_trainer(model_settings()))
    with pytest.raises(InputError, match=r"a value of nan for a token with .*advantages -1\.5"):
        dapo_update(trainer, SAMPLES, DapoUpdateSettings(loss=name, minibatches=1), 1.0, 1)
    assert same_bits(factors_of(trainer), before)


def test_a_minibatch_holds_whole_episodes():
    """Each has two samples of two tokens."""
    name = written(
        "return (tokens.logprobs - tokens.logprobs.detach()) + torch.bincount(tokens.episode)[tokens.episode]"
    )
    metrics = dapo_update(make_trainer(model_settings()), SAMPLES, DapoUpdateSettings(loss=name, minibatches=4), 1.0, 1)
    assert metrics["train/loss"] == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss": "GSPO"}, "use one of dapo, grpo, dr_grpo, gspo, cispo, sapo"),
        ({"loss": "sapo", "clip_high": 0.3}, "sapo does not read clip_high"),
        ({"loss": "own.py:loss", "importance": "mask"}, "does not read importance"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        DapoUpdateSettings(**keys)


def test_a_clip_that_is_given_replaces_the_losss_own():
    settings = DapoUpdateSettings(loss="gspo", clip_high=0.01)
    assert (settings.clip_low, settings.clip_high) == (3e-4, 0.01)
