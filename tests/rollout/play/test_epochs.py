"""Training draws each task once in an epoch, whatever is sampled again, played ahead or interrupted."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nibble.core.errors import Collapsed
from nibble.core.seeds import derive_seed
from nibble.rl.loop import dapo_update
from nibble.rl.store.checkpoints import newest_checkpoint
from nibble.rollout.engines.interface import Reply
from nibble.rollout.fleet.supply import GroupSupply
from nibble.rollout.play.episodes import Episode, Turn
from nibble.rollout.play.epochs import TaskOrder
from nibble.rollout.play.groups import DrawAhead, collect_groups, step_seeds
from nibble.rollout.settings import GroupSettings
from nibble.trainer.interface import TrainerDown
from tests.support.commands import read_metrics
from tests.support.local import LocalTrainer
from tests.support.runs import train_here

pytest_plugins = ["tests.support.without_ray"]


def tasks_of(order, draws):
    return [order.reset_seed(ahead) % order.count for ahead in range(draws)]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 7473])
def test_as_many_draws_as_tasks_see_them_all(count):
    assert sorted(tasks_of(TaskOrder(0, count), count)) == list(range(count))


def test_each_epoch_and_each_run_seed_has_its_own_order_and_no_reset_seed_comes_twice():
    first, second, other = (tasks_of(order, 50) for order in (TaskOrder(0, 50), TaskOrder(0, 50, 50), TaskOrder(1, 50)))
    assert len({*map(tuple, (first, second, other, range(50)))}) == 4 and sorted(second) == list(range(50))
    assert len({TaskOrder(0, 3).reset_seed(ahead) for ahead in range(90)}) == 90


def test_a_sorted_file_is_drawn_evenly_from_the_start():
    quarters = Counter(task // 2500 for task in tasks_of(TaskOrder(0, 10_000), 400))
    assert all(70 < quarters[quarter] < 130 for quarter in range(4))  # 100, with a deviation of 9.


@pytest.mark.parametrize("count", [10**9, 10**30])
def test_a_generator_may_declare_any_number_of_tasks(count):
    seeds = {TaskOrder.following(None, 0, count).reset_seed(ahead) for ahead in range(50)}
    assert len(seeds) == 50 and max(seeds) < 2**31


def test_other_tasks_or_another_seed_begin_the_next_epoch():
    stored = TaskOrder(0, 10, 13)
    assert TaskOrder.following(stored, 0, 10) == stored
    assert TaskOrder.following(stored, 0, 7) == TaskOrder(0, 7, 14)
    assert TaskOrder.following(stored, 1, 10) == TaskOrder(1, 10, 20)
    assert TaskOrder.following(stored, 0, None) is None


def test_without_a_task_count_the_seeds_are_those_of_the_release():
    seeds = step_seeds(GroupSettings(group_size=2), 5, 3, range(1, 2))
    assert [own.env for own in seeds] == 2 * [derive_seed(5, "dapo", 3, 1) % 2**31]


@pytest.mark.parametrize(("has_spares", "overlap"), [(False, False), (True, False), (True, True)])
def test_no_task_is_lost_to_dynamic_sampling_spare_groups_or_overlap(has_spares, overlap):
    settings, order = GroupSettings(groups=3, group_size=2, draw_ahead=2), TaskOrder(0, 11)

    def play(seeds):
        time.sleep(random.random() / 500)
        reward = 0 if seeds.env % 11 < 4 else hash(seeds) % 10**6
        return Episode(seeds, (Turn("", (1,), Reply((2,), (0.0,), False), "", reward),), {})

    def collect(step, order):
        draws = DrawAhead(lambda seeds: [pool.submit(play, own) for own in seeds], settings, 0, step, has_spares, order)
        return collect_groups(draws.play, settings, 0, step, order=order)

    with ThreadPoolExecutor(8) as pool:
        supply = GroupSupply(collect, 6, overlap, order)
        steps = [supply.take(step) for step in range(1, 7)]
    drawn = [{episode.seeds.env % 11 for episode in group.episodes} for step in steps for group in step.drawn]
    assert len(drawn) > 22 and drawn == [{task} for task in tasks_of(order, len(drawn))]
    assert steps[-1].metrics()["rollout/epoch"] == len(drawn) / 11


@pytest.mark.slow
@pytest.mark.usefixtures("task")
@pytest.mark.parametrize("overlap", ["false", "true"])
def test_a_run_goes_on_from_its_checkpoints_place(tmp_path, monkeypatch, overlap):
    Path("rows.csv").write_text("prompt\n" + "\n".join("abcdefg"))
    Path("pay.py").write_text("def reward(reply):\n    return sum(reply.encode())\n")
    keys = ["sft=null", "env={id: nibble/Prompts-v0, args: {data: rows.csv, reward: 'pay.py:reward'}}"]
    keys += ["dapo={groups: 1, group_size: 2, dynamic_sampling: false}", "eval.episodes=0", "checkpoint.every=2"]
    keys += [f"rollout.overlap={overlap}"]

    def prompts(steps):
        files = (tmp_path / "episodes" / f"dapo-{step:06d}.jsonl" for step in steps)
        return [json.loads(file.read_text().splitlines()[0])["turns"][0]["observation"] for file in files]

    train_here(tmp_path, *keys, "dapo.steps=2")
    (tmp_path / "metrics.jsonl").unlink()
    deaths = [TrainerDown("it was killed")]

    def update(trainer, samples, dapo, temperature, step, *others):
        if step == 4 and deaths:  # Step 3 is not saved.
            raise deaths.pop()
        return dapo_update(trainer, samples, dapo, temperature, step, *others)

    monkeypatch.setattr("nibble.rl.loop.dapo_update", update)
    monkeypatch.setattr(LocalTrainer, "restart", lambda trainer, model: None, raising=False)
    train_here(tmp_path, *keys, "dapo.steps=7")
    assert not deaths and sorted(last := prompts(range(1, 8))) == list("abcdefg")
    assert [row["rollout/epoch"] for row in read_metrics(tmp_path)] == [step / 7 for step in range(1, 8)]

    def collapse(*arguments):
        raise Collapsed("the loss is not finite")

    with monkeypatch.context() as patch:
        patch.setattr("nibble.rl.loop.dapo_update", collapse)
        patch.setattr("nibble.rl.store.retention.last_healthy", lambda checkpoints, *rest: checkpoints[0])
        patch.setattr("nibble.rl.store.retention.best", lambda *arguments: None)
        train_here(tmp_path, *keys, "dapo.steps=9", status=3)
    assert newest_checkpoint(tmp_path).step < 7
    train_here(tmp_path, *keys, "dapo.steps=7")
    assert prompts(range(1, 8)) == last


@pytest.mark.usefixtures("task")
def test_an_epoch_covers_the_training_rows_though_fewer_are_held_out(tmp_path):
    Path("rows.csv").write_text("prompt\n" + "\n".join("abcde"))
    Path("held.csv").write_text("prompt\ny\nz")
    Path("pay.py").write_text("def reward(reply):\n    return sum(reply.encode())\n")
    keys = ["sft=null", "env={id: nibble/Prompts-v0, args: {data: rows.csv, reward: 'pay.py:reward'}}"]
    keys += ["dapo={steps: 1, groups: 5, group_size: 2, dynamic_sampling: false}", "eval={args: {data: held.csv}}"]
    train_here(tmp_path, *keys)
    lines = (tmp_path / "episodes" / "dapo-000001.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["turns"][0]["observation"] for line in lines) == list("aabbccddee")
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["rollout/epoch"] == 1
