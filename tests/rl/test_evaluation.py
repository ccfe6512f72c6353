"""What an evaluation plays: its tasks, their samples, and named sets."""

import json
import re
from collections import defaultdict
from itertools import batched
from pathlib import Path
from types import SimpleNamespace

import pytest

from nibble.core.errors import InputError
from nibble.core.seeds import derive_seed
from nibble.rl.evaluation import play_evaluation
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.recipe.stored import shown_recipe
from nibble.rl.store.history import History, task_of
from nibble.rl.store.task_files import input_checksums
from nibble.rollout.settings import RolloutSettings
from tests.support.builders import make_trainer, model_settings, nibble_command
from tests.support.commands import read_metrics
from tests.support.local import LocalTrainer, local_rollouts

pytest_plugins = ["tests.support.without_ray"]

ENV = "env={id: nibble/Prompts-v0, args: {data: train.jsonl, reward: 'score.py:reward'}}"
HELD_OUT = "eval.args={data: test.jsonl}"


def recipe_on(counts, *keys):
    for name, count in counts.items():
        Path(name).write_text("".join(json.dumps({"prompt": f"{name} {row}"}) + "\n" for row in range(count)))
    Path("score.py").write_text("def reward(reply): return 0")
    return training_job(load_recipe("mario-tiny", ["sft=null", "eval={}", ENV, *keys])).recipe


def rows_played(trained, *keys):
    recipe = recipe_on({"train.jsonl": trained, "test.jsonl": 150}, *keys)
    with local_rollouts(
        model_settings(), RolloutSettings(max_tokens=1), None, recipe.env, recipe.eval_envs
    ) as rollouts:
        rollouts.publish(LocalTrainer(make_trainer(model_settings())), "first")
        episodes = play_evaluation(rollouts, recipe.eval, recipe.seed)[""]
    return sorted(int(episode.turns[0].observation.split()[1]) for episode in episodes)


def test_a_held_out_file_is_played_whole_and_a_small_training_file_once():
    assert rows_played(5, HELD_OUT) == list(range(150))
    assert rows_played(5) == list(range(5))


@pytest.mark.parametrize(("keys", "count", "stretch"), [((), 64, 10), ((HELD_OUT, "eval.episodes=50"), 50, 3)])
def test_fewer_episodes_are_spread_over_the_file(keys, count, stretch):
    rows = rows_played(640, *keys)
    assert [row // stretch for row in rows] == list(range(count))
    assert len({row % stretch for row in rows}) == stretch  # A file may have its kinds of task in turn.


def test_held_out_prompts_that_are_in_the_sft_data_get_a_warning():
    recipe_on({"train.jsonl": 2, "test.jsonl": 3})
    Path("sft.jsonl").write_text('{"prompt": "test.jsonl 1\\n", "completion": "a"}')
    Path("run").touch()  # The launch is refused next.
    result = nibble_command("train", "mario-tiny", ENV, HELD_OUT, "sft={data: sft.jsonl}", "run_dir=run", status=2)
    assert re.search(r"1 of the 3 prompts in \S*test.jsonl are also in sft.data, such as 'test.jsonl 1'", result.stderr)


@pytest.mark.parametrize("key", ["dapo.group_size", "dapo.groups", "eval.episodes", "sft.teacher_episodes"])
def test_more_episodes_than_the_driver_could_hold_are_refused(key):
    with pytest.raises(InputError, match=rf"(?s)(?=.*{key}).*1,?048,?576"):
        load_recipe("mario-tiny", [f"{key}=1e9"])


SETS = "eval.sets={long: {data: test.jsonl}, short: {data: other.jsonl, reward: 'other.py:reward'}}"


def seeds_asked_for(*keys):
    asked = []
    rollouts = SimpleNamespace(
        traits=lambda name: SimpleNamespace(task_count=None), play=lambda one, _: asked.extend(one)
    )
    play_evaluation(rollouts, load_recipe("mario-tiny", ["eval={episodes: 2}", *keys]).eval, 0)
    return [(seeds.env, seeds.sampling) for seeds in asked]


def test_the_seeds_are_the_releases_and_a_tasks_further_samples_follow_its_first():
    first = derive_seed(0, "eval") % 2**30
    released = [(first + n, derive_seed(0, "eval", n, 0)) for n in range(2)]
    assert seeds_asked_for() == released
    sampled = seeds_asked_for("eval.samples=3")
    assert sampled[::3] == released and len({sampling for _, sampling in sampled}) == 6
    assert [env for env, _ in sampled] == [first] * 3 + [first + 1] * 3


@pytest.fixture
def with_sets(task):
    recipe_on({"train.jsonl": 4, "test.jsonl": 70, "other.jsonl": 3})
    Path("score.py").write_text("def reward(reply, prompt): return int(prompt.split()[1]) % 7 == 0")
    Path("other.py").write_text("def reward(reply): return 1")
    return ENV, "eval={samples: 2}", SETS, "dapo=null"


def replies_by_prompt(name):
    replies = defaultdict(list)
    for line in map(json.loads, Path("run/episodes/sft-eval.jsonl").read_text().splitlines()):
        if line["set"] == name:
            replies[line["turns"][0]["observation"]].append(line["turns"][0]["action"])
    return replies


def test_each_named_set_is_played_whole_stored_and_shown(task, with_sets):
    summary = task.train(*with_sets).stdout
    row = read_metrics(Path("run"))[-1]
    assert (row["eval/long/reward"], row["eval/short/reward"]) == pytest.approx((1 / 7, 1))
    assert row["eval/reward"] == row["eval/pass@2"] == pytest.approx(4 / 7)
    assert row["noise/eval/long"] == pytest.approx((1 / 7 * 6 / 7 / 69) ** 0.5)
    long, short = replies_by_prompt("long"), replies_by_prompt("short")
    assert [len(replies) for replies in (*long.values(), *short.values())] == [2] * 73
    assert any(first != second for first, second in long.values())
    assert re.search(r"long/pass@2 +14.3%", summary) and re.search(r"short/reward +1.000", summary)

    assert task.evaluate(*with_sets) == {name: row[name] for name in row if name.startswith(("eval/", "noise/"))}
    table = nibble_command("eval", "recipe.yaml", *with_sets, "--episodes", 1).stdout
    assert re.search(r"short/reward +1.000 +0.000", table) and "standard error" in table


def test_a_greedy_evaluation_repeats_itself_and_leaves_training_as_it_is(task):
    stderr = task.train("sft=null", "dapo.steps=1", "eval.temperature=0", "eval.samples=3").stderr
    assert "eval.temperature=0 is greedy, so a task's 3 samples" in stderr

    def rewards(name):
        return [json.loads(line)["reward"] for line in Path(f"run/episodes/{name}.jsonl").read_text().splitlines()]

    assert [len(set(samples)) for samples in batched(rewards("dapo-eval"), 3, strict=True)] == [1] * 8
    assert len(set(rewards("dapo-000001")[:4])) > 1


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("eval.sets.short.data=absent.jsonl", "absent.jsonl"),
        ("eval.sets.short.colour=red", "eval.sets.short.colour"),
        ("eval.sets.short.data=wordy.jsonl", "trainer.token_budget"),
        ("eval.sets={a/b: {}}", "'a/b' cannot name a set"),
        ("eval.sets={data: test.jsonl}", "give the set data the env.args"),
        ("eval.samples=1e6", "lower eval.episodes or eval.samples"),
        ("eval.temperature=-1", "eval.temperature is -1"),
    ],
)
def test_a_bad_set_is_refused_before_the_load(task, with_sets, key, message):
    Path("wordy.jsonl").write_text(json.dumps({"prompt": "q z " * 100}))
    assert message in task.train(*with_sets, "trainer.token_budget=64", key, status=2).stderr
    assert not task.started


@pytest.mark.parametrize("key", ["eval.samples=4", "eval.temperature=0", "eval.sets.new={}", "other.jsonl", "dapo={}"])
def test_a_resume_that_evaluates_otherwise_has_a_new_task(with_sets, key):
    def task_with(*keys):
        recipe = training_job(load_recipe("recipe.yaml", [*with_sets, *keys])).recipe
        assert Path(recipe.eval.sets["short"]["data"]).is_absolute()
        return task_of(shown_recipe(recipe), input_checksums(recipe))

    history = History([{"step": 1}], task=task_with())
    if "=" not in key:
        Path(key).write_text('{"prompt": "another"}')
    history.go_on_with(task_with(key) if "=" in key else task_with())
    assert history.task_starts == ([] if key == "dapo={}" else [1])
