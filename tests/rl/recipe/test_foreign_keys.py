"""The hints for the keys of TRL, PEFT and verl."""

import dataclasses
import re
from functools import reduce

import pytest

from nibble.core.errors import InputError
from nibble.rl.recipe import foreign_keys
from nibble.rl.recipe.errors import Places, validated
from nibble.rl.recipe.keys import _ANNOTATIONS
from nibble.rl.recipe.loading import load_recipe

NONE = "nibble has no key like it"


def test_each_hint_names_keys_that_exist():
    for key in foreign_keys._HINTS:
        hint = foreign_keys.foreign_hint(key)
        named = re.fullmatch(r"did you mean (.+?)\?.*|nibble (?:has|loads) no .*: remove it", hint)[1]
        for name in (named.split(" or ") if named else []) + re.findall(r"\brollout\.\w+", hint):
            assert tuple(re.sub(r"(?<=^env.args)\..*", "", name).split(".")) in _ANNOTATIONS, hint


def test_no_field_of_trl_is_taken_for_a_misspelling_wherever_it_is_placed():
    from peft import LoraConfig
    from trl import GRPOConfig, SFTConfig

    names = {field.name for config in (GRPOConfig, SFTConfig, LoraConfig) for field in dataclasses.fields(config)}
    assert {"beta", "num_generations", "lora_dropout", "packing"} <= names
    for section in [(), ("sft",), ("dapo",), ("model", "lora"), ("trainer",), ("eval",), ("training_args",)]:
        unknown = {name for name in names if (*section, name) not in _ANNOTATIONS}
        document = reduce(lambda inner, name: {name: inner}, reversed(section), dict.fromkeys(unknown, 1))
        with pytest.raises(InputError) as raised:
            validated(document, document, Places({(): "r"}))
        hints = dict(re.findall(r"(\w+) is not a recipe key: (.*)", str(raised.value)))
        assert hints.keys() == unknown
        for name, hint in hints.items():
            is_same_name = re.fullmatch(rf"did you mean ([\w.]*\b{name}( or )?)+\?", hint)
            assert hint == foreign_keys.foreign_hint((*section, name)) or is_same_name or NONE in hint, (name, hint)


HINTS = {
    "dapo.beta=0.04": "did you mean dapo.kl?",
    "beta=0.04": "did you mean dapo.kl?",
    "grpo.num_generations=8": "grpo.num_generations is not a recipe key: did you mean dapo.group_size?",
    "rollout.max_completion_length=8": "did you mean rollout.max_tokens?",
    "learning_rate=1": "did you mean sft.lr or dapo.lr?",
    "dapo.learning_rate=1": "did you mean dapo.lr?",
    "sft.num_train_epochs=1": "did you mean sft.steps? It counts steps, not epochs",
    "sft.per_device_train_batch_size=1": "did you mean sft.batch_size? That is a whole step's",
    "dapo.epsilon_high=1": "did you mean dapo.clip_high?",
    "dapo.top_p=1": "did you mean rollout.top_p?",
    "lora.r=8": "lora.r is not a recipe key: did you mean model.lora.rank?",
    "peft_config={lora_dropout: 0.1}": "no such option in its plain LoRA",
    "trainer.ddp_timeout=1": NONE,
    "actor_rollout_ref.actor.optim.lr=1e-6": "actor.optim.lr is not a recipe key: did you mean dapo.lr?",
    "actor_rollout_ref.actor.ppo_mini_batch_size=8": "did you mean dapo.minibatches? It counts the updates",
    "+actor_rollout_ref.actor.kl_loss_coef=0.1": "did you mean dapo.kl?",
    "actor_rollout_ref.actor.qat.group_size=16": NONE,
    "actor_rollout_ref.model.path=m": "did you mean model.base?",
    "actor_rollout_ref.rollout.n=8": "did you mean dapo.group_size?",
    "actor_rollout_ref.rollout.val_kwargs.n=8": "did you mean eval.samples?",
    "actor_rollout_ref.rollout.tensor_model_parallel_size=2": "did you mean rollout.gpus?",
    "actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2": "did you mean trainer.tp?",
    "critic.optim.lr=1": "nibble has no critic",
    "data.train_files=t.parquet": "did you mean sft.data or env.args.data?",
    "+data.shuffle=true": NONE,
    "algorithm.kl_ctrl.kl_coef=0": "did you mean dapo.kl?",
    "trainer.test_freq=5": "eval.every",
    "training.group_size=4": "did you mean dapo.group_size?",
    "dapo.rl=1": "did you mean dapo.lr?",
}


@pytest.mark.parametrize("override", HINTS)
def test_a_key_of_theirs_gets_its_hint(override):
    with pytest.raises(InputError) as raised:
        load_recipe("mario-tiny", [override])
    assert HINTS[override] in str(raised.value).splitlines()[-1]
