"""The guard on rewards: simulated and recorded curves, and real runs in one process."""

import json
from contextlib import contextmanager
from hashlib import sha256
from itertools import product, takewhile
from pathlib import Path

import numpy as np
import pytest

from nibble.core.errors import Collapsed
from nibble.policy.lora.files import read_adapter
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.steps import steps_left, why_it_is_over
from nibble.rl.store.checkpoints import list_checkpoints
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.store.task_files import task_checksums
from nibble.rl.watch import guard
from nibble.rollout.play.groups import standard_error
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.rl.store.test_run_folder import recipe_for, take_step
from tests.support.builders import factors_of, make_trainer, model_settings, same_bits
from tests.support.curves import GAP, REWARDS, SHAPES, STEADY, ending, judged, step_line
from tests.support.local import LocalTrainer, local_rollouts, local_run
from tests.support.paths import ROOT
from tests.support.wandb_files import wandb_records

RECORDED = list(map(json.loads, Path(__file__).with_name("entropy_runs.jsonl").read_text().splitlines()))
"""The metrics of the findings' two recipes with an entropy bonus, for three seeds."""
CONSTANT = {"rollout/constant_groups": 1, "rollout/reward_error": 0}


def simulated(seed, shape, steps, **sampling):
    random = np.random.default_rng(seed)
    return (step_line(random, shape(step), **sampling) for step in range(steps))


def constant(reward):
    return CONSTANT | dict.fromkeys(("rollout/raw_reward", "rollout/reward_min", "rollout/reward_max"), reward)


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(1, marks=pytest.mark.slow), pytest.param(10, marks=[pytest.mark.accept, pytest.mark.timeout(1800)])],
)
def test_under_one_healthy_run_in_a_hundred_is_stopped_in_500_steps(seeds):
    cases = list(product(SHAPES, REWARDS, range(seeds)))
    endings = [
        ending(simulated(seed, SHAPES[shape], 500, reward=reward)) for seed, (shape, reward, _) in enumerate(cases)
    ]
    stopped = [(case, end) for case, end in zip(cases, endings, strict=True) if end[0]]
    print(f"{len(stopped)} of {len(cases)} were stopped: {stopped}")
    assert len(stopped) < len(cases) / 100, stopped


@pytest.mark.parametrize(("best", "groups", "at"), [(0.95, 4, 25), (0.7, 4, 60), (0.5, 8, 60), (0.3, 16, 60)])
def test_a_halved_reward_is_caught_within_15_steps(best, groups, at):
    for seed in range(10):
        lines = simulated(seed, lambda step: min(0.05 + step / 10, best) / (1 + (step >= at)), at + 15, groups=groups)
        how, step = ending(lines)
        assert how == "collapsed" and step > at


@pytest.mark.parametrize(("factor", "offset"), [(1, 100), (1e100, 0), (1e-100, 0), (50, -60)])
def test_the_rewards_unit_and_zero_hide_no_fall(factor, offset):
    def rescaled(line):
        moved = {name: line[name] * factor + offset for name in line if name.endswith(("_reward", "_min", "_max"))}
        return line | moved | {"rollout/reward_error": line["rollout/reward_error"] * factor}

    lines = list(map(rescaled, simulated(0, lambda step: min(0.05 + step / 10, 0.9) if step < 40 else 0.1, 60)))
    assert ending(lines) == ("collapsed", 45)


def test_lines_that_have_only_a_mean_reward_are_judged_by_their_scatter():
    """As those of one group a step are, and those that an older nibble wrote."""
    lines = simulated(0, lambda step: 0.9 if step < 100 else 0.45, 115, groups=8)
    how, step = ending({"rollout/raw_reward": line["rollout/raw_reward"]} for line in lines)
    assert how == "collapsed" and step > 100


@pytest.mark.parametrize("run", RECORDED, ids=lambda run: run["run"])
def test_a_run_that_an_entropy_bonus_ruined_is_stopped_after_its_best(run):
    rewards = run["rollout/raw_reward"]
    how, step = ending({name: run[name][at] for name in run if name != "run"} for at in range(len(rewards)))
    assert how == "collapsed" and step > np.argmax(rewards) + 4


def test_a_dip_that_passes_stops_nothing():
    assert ending(simulated(0, lambda step: 0.1 if 40 <= step < 43 else 0.9, 100, groups=16)) == (None, None)


@pytest.mark.parametrize(("first", "last"), [(0.05, 1), (0.05, 0.75), (0.93, 1)])
def test_a_run_that_improved_and_has_no_signal_left_is_finished(first, last):
    assert ending([*simulated(0, lambda step: first, 3), *[constant(last)] * 9]) == ("finished", 8)


def test_a_run_that_fell_and_has_no_signal_left_is_collapsed():
    lines = [*simulated(0, lambda step: min(0.05 + step / 10, 0.9), 30), *[constant(0.4)] * 9]
    assert ending(lines) == ("collapsed", 35)


@pytest.mark.parametrize(("usual", "how"), [(0, "collapsed"), (1, "finished")])
def test_one_odd_episode_every_fifth_step_is_no_signal(usual, how):
    odd = {"rollout/raw_reward": abs(usual - 1 / 640), "rollout/reward_min": 0, "rollout/reward_max": 1}
    odd |= {"rollout/reward_error": 1 / 640, "rollout/constant_groups": 39 / 40}
    ended = ending([odd, *[constant(usual)] * 4] * 8)
    assert ended[0] == how and ended[1] <= 20


def test_a_policy_that_freezes_at_half_its_best_is_not_finished():
    for seed in range(10):
        rising = simulated(seed, lambda step: min(0.05 + step / 40, 0.7), 50)
        assert ending([*rising, *[constant(0.35)] * 15])[0] == "collapsed"


def test_a_run_that_only_lost_its_one_fine_is_not_finished():
    fined = constant(-1 / 640) | {"rollout/reward_min": -1, "rollout/reward_max": 0, "rollout/constant_groups": 0.97}
    assert ending(line | {"env/is_success": 0} for line in [fined, *[constant(0)] * 9]) == ("collapsed", 6)


def test_a_few_constant_groups_finish_no_run_that_still_learns():
    for seed in range(5):
        assert (
            ending(simulated(seed, lambda step: min(0.4 + step / 100, 0.8), 150, groups=1, rounds=1))[0] != "finished"
        )


def test_a_reward_around_zero_may_wander_as_any_other():
    lines = simulated(0, lambda step: 0.5 + 0.05 * np.cos(step / 15), 120, groups=64, reward="signed")
    assert ending(lines) == (None, None)


def test_a_task_that_an_older_nibble_learnt_is_finished():
    older = [{"rollout/raw_reward": reward} for reward in (0.05, 0.6, 0.95, 1)]
    assert ending([*older, *[constant(1)] * 9]) == ("finished", 9)


@pytest.mark.parametrize(
    ("reward", "counter"), [(1, guard.SOLVED_STEPS), (0, guard.UNHEALTHY_STEPS), (9, guard.UNHEALTHY_STEPS)]
)
def test_a_learnt_task_stays_learnt_across_a_change_that_leaves_its_reward(reward, counter):
    earlier, rows = [row for row, _ in judged(simulated(0, lambda step: min(0.05 + step / 5, 0.99), 12))], []
    for step in range(13, 18):
        guard.judge(row := STEADY | constant(reward) | {"step": step}, [earlier, rows], 7.15, 0.3, "")
        rows.append(row)
    assert rows[-1][counter] == 5


def test_a_norm_that_shrinks_step_by_step_is_caught():
    assert ending({"adapter/b_norm": 7 * 0.6**step} for step in range(20)) == ("collapsed", 7)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_gap_that_grows_step_by_step_is_caught(lag):
    assert ending({GAP: 0.03 * 1.1**step, "rollout/version_lag": lag} for step in range(50)) == ("collapsed", 30)


REWARD = """
def reward(completion, answerable):
    return bool(answerable) and completion.strip()[:1] in tuple("abcdefgh")
"""


@contextmanager
def letters(tmp_path, *keys, unanswerable=0):
    """A bool reward with no `is_success`, which a random model earns now and then."""
    rows = [{"prompt": f"{row} >", "answerable": row >= unanswerable} for row in range(4)]
    (data := tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "reward.py").write_text(REWARD)
    env = EnvSettings(id="nibble/Prompts-v0", args={"data": str(data), "reward": f"{tmp_path}/reward.py:reward"})
    model = model_settings(lora={"rank": 8, "alpha": 16})
    trainer = LocalTrainer(make_trainer(model))
    dapo = "dapo={steps: 80, groups: 4, group_size: 16, max_rounds: 2, minibatches: 1, lr: 1.0e-2}"
    with (
        local_rollouts(model, RolloutSettings(max_tokens=1), env=env) as rollouts,
        local_run(trainer, rollouts, tmp_path / "run", dapo, f"env={env.model_dump_json()}", *keys) as (folder, train),
    ):
        folder.write_recipe()
        yield trainer, folder, train


def names_in(folder):
    return sorted(path.name for path in (folder.path / "checkpoints").iterdir())


@pytest.mark.parametrize("unanswerable", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_learnt_task_ends_as_finished_with_its_last_adapter(tmp_path, unanswerable):
    with letters(tmp_path, unanswerable=unanswerable) as (trainer, folder, train):
        train()
        assert "DAPO is finished: the reward rose" in why_it_is_over(folder._recipe, folder)
    assert folder.checkpoint.step == len(folder.rows) < 80 and not any("." in name for name in names_in(folder))
    assert same_bits(dict(read_adapter(folder.path / "adapter")), factors_of(trainer))


@pytest.mark.slow
def test_a_run_that_entropy_ruins_warns_stops_and_goes_on_from_its_best(tmp_path):
    keys = ["checkpoint={every: 1, keep: 1}", "wandb.mode=offline"]
    with letters(tmp_path, *keys, "dapo.steps=5") as (_, folder, train):
        train()
    assert folder.rows[-1]["rollout/raw_reward"] > 0.8
    with letters(tmp_path, *keys, "dapo.entropy=1") as (_, folder, train), pytest.raises(Collapsed) as raised:
        train()
    assert "the reward fell" in str(raised.value) and f"best checkpoint is {folder.checkpoint.folder}" in str(
        raised.value
    )
    assert folder.rows[folder.checkpoint.step]["rollout/raw_reward"] > 0.8 > folder.rows[-1]["rollout/raw_reward"]
    assert same_bits(*(dict(read_adapter(path / "adapter")) for path in (folder.path, folder.checkpoint.folder)))
    files = sorted(folder.path.glob("wandb/*run-*/*.wandb"))
    alerts = [(one.alert.title, one.alert.level) for path in files for one in wandb_records(path) if one.alert.title]
    assert ("the reward fell", "WARN") in alerts and alerts[-1] == ("the collapse guard stopped the run", "ERROR")
    best = folder.checkpoint.step
    with letters(tmp_path, *keys, f"dapo.steps={best + 1}") as (_, folder, train):
        train()
    assert folder.rows[-1][guard.UNHEALTHY_STEPS] == 0 and len(folder.rows) == best + 1


@pytest.mark.slow
def test_a_reward_function_that_is_edited_begins_a_new_history(tmp_path):
    """Or a smaller scale would pass for a collapse, and a finished run would refuse its new task."""
    with letters(tmp_path) as (_, folder, train):
        train()
    finished, path = len(folder.rows), tmp_path / "reward.py"
    path.write_text(REWARD.replace("bool(", "0.1 * ("))
    with (edited := RunFolder(folder._recipe)).opened():
        assert edited.recipe_changes() == ["env.args.reward names a file whose content has changed"]
        assert steps_left(folder._recipe, edited, "dapo") == range(finished + 1, 81)
        edited.write_recipe()
        assert edited.comparable_rows() == [] and not edited.recipe_changes()
        assert steps_left(folder._recipe, edited, "dapo") == range(finished + 1, 81)


def test_code_and_data_are_found_however_the_recipe_names_them():
    recipe = load_recipe("granite-moe-arithmetic", ["env.args.note=no file", "env.args.url=http://localhost:1"])
    folder = ROOT / "recipes" / "arithmetic"
    files = {"env.args.data": "train.jsonl", "env.args.reward": "__init__.py", "eval.args.data": "test.jsonl"}
    assert task_checksums(recipe) == {
        key: sha256((folder / name).read_bytes()).hexdigest() for key, name in files.items()
    }


def evaluated(*rewards, every=3):
    """The last line of a run whose training is steady, and whose evaluations of 64 episodes have these means."""
    rows = []
    for step in range(1, every * len(rewards) + 1):
        guard.judge(row := STEADY | {"step": step}, [rows], 7.15, 0.3, "")
        if step % every == 0:
            row["eval/reward"] = reward = rewards[step // every - 1]
            row["noise/eval"] = standard_error(played := [float(n < 64 * reward) for n in range(64)])
            guard.judge_evaluation(row, rows, played)
        rows.append(row)
    return rows


@pytest.mark.parametrize(
    ("rewards", "unhealthy"),
    [
        ([1, 0.62], 1),
        ([1, 0.62, 0.6, 0.6], 7),
        ([1, 0.62, 0.95], 0),
        ([1, 0.85], 0),
        ([1.01, 1, 1], 0),
        ([0.4, 0.5, 0.3], 0),
    ],
)
def test_an_evaluation_is_unhealthy_if_it_is_far_below_the_best(rewards, unhealthy):
    assert evaluated(*rewards)[-1][guard.UNHEALTHY_STEPS] == unhealthy


def test_a_last_checkpoint_whose_evaluation_fell_is_not_marked_healthy(tmp_path):
    with (folder := RunFolder(recipe_for(tmp_path, "checkpoint.keep=1"))).opened():
        for row in evaluated(1, 0.62):
            take_step(folder, **row, save="eval/reward" in row, is_final=row["step"] == 6)
    assert folder.best_checkpoint().step == 3 and folder.checkpoint.step == 6
    assert folder.best_checkpoint().is_marked_healthy and not folder.checkpoint.is_marked_healthy


@pytest.mark.parametrize("peak", [40, 0])
def test_after_a_slow_fall_the_best_by_training_reward_is_still_there(tmp_path, peak):
    lines = simulated(0, lambda step: 0.9 - abs(step - peak) / 60, 90, groups=32)
    with (folder := RunFolder(recipe_for(tmp_path, "checkpoint.keep=1"))).opened():
        folder.save_start(make_trainer(model_settings()).save)
        for row, _ in takewhile(lambda one: one[0][guard.UNHEALTHY_STEPS] < 5, judged(lines)):
            take_step(folder, **row, save=row["step"] % 10 == 0, is_final=False)
        assert peak + 10 < len(folder.rows) < 90 and folder.go_back_to_healthy(to_best=True).step == peak


@pytest.mark.parametrize(("falls_at", "evaluation"), [(61, {}), (59, {}), (48, {50: 0.05})])
def test_a_checkpoint_from_within_the_fall_is_never_the_best(tmp_path, falls_at, evaluation):
    for seed in range(4):
        lines = simulated(seed, lambda step: 0.25 if step + 1 >= falls_at else min(0.05 + step / 50, 0.8), 90)
        with (folder := RunFolder(recipe_for(tmp_path / str(seed), "checkpoint.keep=1"))).opened():
            for row, _ in judged(lines):
                row |= {"eval/reward": evaluation[row["step"]]} if row["step"] in evaluation else {}
                if row[guard.UNHEALTHY_STEPS] >= 5:
                    folder.append(row)
                    break
                take_step(folder, **row, save=row["step"] % 10 == 0, is_final=False)
            assert 20 <= folder.go_back_to_healthy(to_best=True).step < falls_at - 1


def test_a_change_that_was_made_after_the_best_holds_from_it_once_the_run_has_gone_back(tmp_path):
    for keys, step in [([], 1), ([], 2), (["env.args={level: 2-1}"], 3)]:
        with (folder := RunFolder(recipe_for(tmp_path, "checkpoint.keep=9", *keys))).opened():
            folder.write_recipe()
            take_step(folder, "dapo", step)
    for checkpoint in list_checkpoints(folder.path / "checkpoints")[1:]:
        checkpoint.set_aside("collapsed")
    with (folder := RunFolder(recipe_for(tmp_path, *keys))).opened():
        take_step(folder, "dapo", 2)
    assert [row["step"] for row in folder.comparable_rows()] == [2]


def test_a_policy_that_dips_and_then_freezes_at_its_first_reward_has_not_improved():
    def line(mean, low, high, error, identical):
        names = "raw_reward", "reward_min", "reward_max", "reward_error", "identical_groups", "constant_groups"
        values = mean, low, high, error, identical, identical
        return {f"rollout/{name}": value for name, value in zip(names, values, strict=True)}

    frozen = [line(0.782, 0.782, 0.782, 0, 1)] * 20
    assert ending([line(0.781, 0.36, 1.5, 0.07, 0), line(0.28, 0.23, 0.64, 0.05, 0.5), *frozen]) == ("collapsed", 7)
