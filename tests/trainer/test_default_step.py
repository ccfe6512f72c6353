"""What an update leaves out by default: recomputing that memory does not need, and second copies of a prompt."""

import pytest

from nibble.core.messages import Sample
from nibble.rl.loop import dapo_update
from nibble.trainer.settings import DapoUpdateSettings
from tests.support.builders import gradients_of, leave_gradient, make_trainer, model_settings, same_bits, whole
from tests.support.models.oracle import random_ids


def test_only_a_longer_pack_is_recomputed_and_to_the_same_bits():
    trainer, calls, gradients = make_trainer(model_settings(), recompute="auto"), [], []
    trainer.load_canary(("attention", "experts"))
    trainer.model.body.layers[0].layer.register_forward_hook(lambda *_: calls.append(1))
    for tokens, passes in [(49, 2), (50, 1)]:
        calls.clear()
        trainer.recompute_above(tokens)
        leave_gradient(trainer, [whole(random_ids(31, 0)), whole(random_ids(21, 1))])
        gradients.append(gradients_of(trainer))
        assert len(calls) == passes
    assert same_bits(*gradients)


@pytest.mark.parametrize("loss", ["dapo", "grpo"])
def test_a_groups_long_prompt_is_computed_in_one_minibatch(loss):
    trainer, sizes = make_trainer(model_settings()), []
    trainer.model.body.register_forward_hook(lambda _, __, output: sizes.append(output.last_hidden_state.shape[1]))
    prompts = [(group,) * 40 for group in range(4)]
    samples = [Sample((*prompt, own, 9), (40, 41), (-5.0, -5.0), own - 1.5) for prompt in prompts for own in range(4)]
    dapo_update(trainer, samples, DapoUpdateSettings(loss=loss), 1.0, step=1)
    assert sizes == [3 * 44, 44, 44, 44, 44]
