"""The collapse guard, on real runs in one process and on metrics written by hand."""

import pytest
import torch

from nibble.core.errors import Collapsed
from nibble.policy.lora.files import read_adapter
from nibble.rl.loop import sft_update
from nibble.rl.watch import guard
from tests.support.builders import (
    factors_of,
    make_trainer,
    model_settings,
    same_bits,
    whole,
)
from tests.support.curves import GAP, judged
from tests.support.local import run_on


def counted(*changes, max_gap=0.3):
    """The titles of each step's signs, and the last line."""
    rows, signs = zip(*judged(changes, max_gap), strict=True)
    return [[sign.title for sign in found] for found in signs], rows[-1]


@pytest.mark.parametrize(
    ("change", "title"),
    [
        ({"rollout/constant_groups": 1}, "constant groups"),
        ({"rollout/constant_groups": 1, "env/is_success": 0.95}, "constant groups"),
        ({"rollout/constant_groups": 0.95, "rollout/identical_groups": 0.95}, "identical samples"),
        ({"train/masked_truncated": 1.0}, "every reply is masked"),
        ({"adapter/b_norm": 0.061}, "the adapter's norm dropped"),
        ({GAP: 0.31}, "the gap between trainer and engine is over its limit"),
        ({GAP: 0.6, "rollout/version_lag": 1}, "the gap between trainer and engine jumped"),
    ],
)
def test_a_sign_is_counted_for_as_long_as_it_lasts(change, title):
    titles, last = counted(change, change, {}, change, change, change)
    assert titles == [[title], [title], [], [title], [title], [title]]
    assert (last[guard.UNHEALTHY_STEPS], last[guard.SOLVED_STEPS]) == (3, 0)


def test_the_gaps_limit_is_the_recipes_however_slowly_the_gap_grows():
    growing = [{GAP: 0.03 * 1.1**step} for step in range(30)]  # Over 0.3 from step 25 on.
    assert counted(*growing)[1][guard.UNHEALTHY_STEPS] == 5
    assert counted(*growing, max_gap=0.5)[1][guard.UNHEALTHY_STEPS] == 0


@pytest.mark.parametrize(
    "changes",
    [
        [{"rollout/constant_groups": 0.95}] * 3,  # A hard task, in which some groups still differ.
        [{"rollout/constant_groups": 0.95, "rollout/identical_groups": 0.95, "env/is_success": 0.99}] * 3,
        [{"train/masked_truncated": 0.95}] * 3,
        [{"adapter/b_norm": 7 * 0.98**step} for step in range(100)],
        [{GAP: 1e-6}, {GAP: 1e-6}, {GAP: 0.05}],
        [{GAP: 1e-6}, {GAP: 0.2, "rollout/version_lag": 1}, {GAP: 0.3, "rollout/version_lag": 1}],
    ],
)
def test_what_a_healthy_run_does_is_no_sign(changes):
    assert not any(counted(*changes)[0])


@pytest.mark.parametrize(
    ("change", "title"),
    [
        ({"rollout/log_probs": -1e-4}, "log-probability near 0"),
        ({GAP: 0.2}, "the gap between trainer and engine jumped"),
    ],
)
def test_a_log_probability_near_zero_or_a_gap_that_bf16_explains_only_warns(change, title):
    titles, last = counted({}, change)
    assert titles[-1] == [title] and last[guard.UNHEALTHY_STEPS] == 0


@pytest.mark.parametrize(
    ("reward", "keys"),
    [(0, []), (1e-300, []), (0.1, ["dapo.dynamic_sampling=false", "dapo.entropy=0.1"]), (-1e100, [])],
)
def test_a_constant_reward_stops_the_run_with_the_adapter_unchanged(tmp_path, reward, keys):
    with run_on(tmp_path, "checkpoint.every=2", "guard.patience=3", *keys, reward=reward) as (trainer, _, train):
        before = factors_of(trainer)
        with pytest.raises(Collapsed, match=r"(?s)unhealthy for 3 steps.*same reward.*What to try.*dapo-000000"):
            train()
    assert same_bits(dict(read_adapter(tmp_path / "adapter")), before)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "dapo-000000",
        "dapo-000002.collapsed",
    ]


def test_a_solved_task_ends_the_run_as_done(tmp_path):
    with run_on(tmp_path, "guard.patience=2", reward=1, wins=True) as (_, folder, train):
        train()
        train()
    assert [row[guard.SOLVED_STEPS] for row in folder.rows] == [1, 2] and folder.checkpoint.step == 2


def test_the_guards_count_goes_on_across_a_resume(tmp_path):
    with run_on(tmp_path, "dapo.steps=3", reward=1) as (_, _, train):
        train()
    with run_on(tmp_path, reward=1) as (_, folder, train), pytest.raises(Collapsed):
        train()
    assert len(folder.rows) == 5 and folder.checkpoint.step == 0


def test_however_often_a_run_collapses_it_goes_back_to_the_same_healthy_checkpoint(tmp_path):
    keys = ["checkpoint={every: 1, keep: 1}", "guard.patience=3"]
    with run_on(tmp_path, *keys, "dapo.steps=2") as (_, _, train):
        train()
    for _ in range(2):
        with run_on(tmp_path, *keys, reward=0) as (_, _, train), pytest.raises(Collapsed, match=r"is .*dapo-000002\."):
            train()


def test_a_loss_that_is_not_finite_never_reaches_the_adapter(monkeypatch):
    trainer = make_trainer(model_settings())
    before = factors_of(trainer)
    monkeypatch.setattr("nibble.rl.loop.cross_entropy", lambda tokens: {"loss": torch.inf - tokens.logprobs})
    with pytest.raises(Collapsed, match="loss is not finite"):
        sft_update(trainer, [whole((1, 2, 3))], lr=1e-2)
    assert same_bits(factors_of(trainer), before)
