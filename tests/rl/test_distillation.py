"""`dapo.teacher`: whole runs, a teacher on its own engines, the guard, the plan, and what is refused."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nibble.core.messages import Sample
from nibble.policy.settings import TARGETS
from nibble.rl.distillation import with_teacher
from nibble.rollout.engines.interface import EngineDown
from nibble.rollout.engines.sglang.server_setup import ServerSetup
from nibble.rollout.fleet.teacher import TeacherEngines, TeacherWorker
from nibble.rollout.settings import RolloutSettings
from nibble.trainer.settings import TeacherSettings
from tests.support.builders import edit_json, make_trainer, model_settings, nibble_command, tiny_glm
from tests.support.commands import Command, read_metrics
from tests.support.curves import ending
from tests.support.models.oracle import logprobs_of, random_ids, stored_in

pytest_plugins = ["tests.support.without_ray"]

KL = "train/teacher_kl"
RECIPE = """
run_dir: run
model: {base: tiny-glm, lora: {rank: 8, alpha: 16}}
env: {id: nibble/Prompts-v0, args: {data: prompts.jsonl}}
dapo: {steps: 8, groups: 2, group_size: 16, minibatches: 1, lr: 3.0e-3}
rollout: {max_tokens: 1}
eval: {episodes: 0}
wandb: {mode: disabled}
"""


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    trainer, folder = make_trainer(model_settings(lora={"rank": 4})), tmp_path_factory.mktemp("expert")
    trainer.load_canary(TARGETS)
    trainer.save(folder)
    return folder / "adapter"


@pytest.fixture
def local(task):
    Path("recipe.yaml").write_text(RECIPE)
    Path("prompts.jsonl").write_text('{"prompt": "run >"}\n{"prompt": "jump >"}\n')
    return task


def test_a_run_with_no_reward_draws_near_its_teacher_and_resumes_exactly(local, expert):
    key = f"dapo.teacher.adapter={expert}"
    summary = local.train(key).stdout
    assert "divergence from the teacher went from" in summary and "reward" not in summary
    rows = read_metrics(Path("run"))
    assert rows[-1][KL] < rows[0][KL] / 2
    for row in rows:
        assert row["rollout/constant_groups"] == 1 and row["rollout/drawn_groups"] == row["rollout/kept_groups"] == 2
        assert row["guard/unhealthy_steps"] == row["guard/solved_steps"] == 0
    for steps in (1, 2):
        local.train(key, "run_dir=resumed", f"dapo.steps={steps}")
    assert [row[KL] for row in read_metrics(Path("resumed"))] == [row[KL] for row in rows[:2]]


def test_another_teacher_is_another_task(local, expert):
    shutil.copytree(expert, "teacher")
    local.train("dapo.teacher.adapter=teacher", "dapo.steps=1")
    edit_json(Path("teacher/adapter.json"), lora={"rank": 4, "alpha": 1})
    assert "whose content has changed" in local.train("dapo.teacher.adapter=teacher", "dapo.steps=2").stderr
    assert json.loads(Path("run/checkpoints/dapo-000002/history.json").read_text())["task_starts"] == [1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "needs env.args.reward"),
        (["env.args.reward=null"], "needs env.args.reward"),
        (["dapo.teacher.weight=2"], "no teacher is named"),
        (["dapo.teacher.adapter=nowhere"], "nowhere does not exist"),
        (["dapo.teacher.base=nowhere"], "dapo.teacher: the base is nowhere"),
        (["dapo.teacher.base={misfit}"], "name it in dapo.teacher.adapter"),
        (["dapo.teacher.base=tiny-glm", "dapo.discount=0.9"], "so dapo.discount would do nothing"),
        (["dapo.teacher.adapter=run/adapter"], "is in run_dir"),
        (["dapo.teacher.adapter={misfit}"], "dapo.teacher: "),
        (["dapo.teacher.adapter=a", "dapo.teacher.quant=nf4"], "remove its quant"),
        (["dapo.teacher.base=tiny-glm", "dapo.teacher.gpus=2"], "set dapo.teacher.engine=sglang"),
        (["dapo.teacher.base=swapped"], "has another tokenizer than tiny-glm (2 tokens differ"),
    ],
)
def test_what_cannot_teach_is_refused_before_the_load(local, oracle, keys, message):
    shutil.copytree(tiny_glm(), "swapped", ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer = json.loads((file := Path("swapped/tokenizer.json")).read_text())
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    file.write_text(json.dumps(tokenizer))
    stderr = local.train(*(key.format(misfit=oracle.adapter) for key in keys), status=2).stderr
    assert message in " ".join(stderr.split()) and not local.started and not Path("run").exists()


class Replica(TeacherWorker):
    name, is_dead = "a teacher", False

    def wait_until_started(self):
        pass

    def score(self, samples):
        if self.is_dead:
            raise EngineDown("it died")
        return super().score(samples)


@pytest.fixture
def engines(oracle):
    model, settings = model_settings(oracle.base, oracle.adapter), RolloutSettings(replicas=2)
    with closing(TeacherEngines(lambda index: Replica(model, settings, 100, ServerSetup()), settings)) as engines:
        yield engines


SAMPLES = [Sample(random_ids(12, seed), targets) for seed, targets in enumerate([(3, 4, 9), (11,), (1, 2)])]


def at_targets(model, temperature=1.0):
    return np.concatenate([logprobs_of(model, one.ids, temperature)[[at - 1 for at in one.targets]] for one in SAMPLES])


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_another_model_is_compared_with_the_policy_at_temperature_1(oracle, engines, temperature):
    engines.workers[0].is_dead = True
    taught = with_teacher(SAMPLES, make_trainer(model_settings(oracle.base)), engines, temperature)
    divergence = at_targets(oracle.stock, temperature) - np.concatenate([one.teacher_logprobs for one in taught])
    assert divergence == pytest.approx(at_targets(oracle.stock) - at_targets(oracle.peft), abs=2e-4)


def test_an_id_that_only_the_policys_padding_has_is_as_unlikely_as_can_be(engines):
    *_, last = scores = engines.score([SAMPLES[0], replace(SAMPLES[1], ids=(*SAMPLES[1].ids[:-1], 10**6))])
    assert last < -1e6 and min(scores[:-1]) > -100


TEACHER = TeacherSettings(adapter="expert")


def divergences(values, noise=0.0):
    random = np.random.default_rng(0)
    quiet = {"rollout/constant_groups": 1, "rollout/identical_groups": 1, "rollout/raw_reward": 0}
    return [
        quiet | {KL: value + noise * random.normal(), "rollout/log_probs": -0.1 * n} for n, value in enumerate(values)
    ]


def test_the_guard_watches_the_divergence_and_not_equal_rewards():
    learning = [0.1 + 3 * 0.8**step for step in range(30)]
    assert ending(divergences(learning))[0] == "collapsed"  # With no teacher.
    assert ending(divergences(learning + [0.1] * 200, 0.05), TEACHER) == (None, None)
    assert ending(divergences([0.05] * 20 + [0.2] * 20, 0.01), TEACHER) == (None, None)
    assert ending(divergences(learning + [2.0] * 20, 0.05), TEACHER) == ("collapsed", 35)
    assert ending(divergences([0.5] + [8.0] * 20, 0.2), TEACHER) == ("collapsed", 6)
    winning = [line | {"env/is_success": 1} for line in divergences(learning)]
    assert ending(winning, TEACHER) == (None, None)


def test_a_reward_may_draw_the_policy_from_its_teacher_and_one_of_weight_0_decides_nothing():
    def paid(lines, rewards):
        pairs = zip(lines, rewards, strict=True)
        return [line | {"rollout/constant_groups": 0.3, "rollout/raw_reward": reward} for line, reward in pairs]

    drifting, ignoring = divergences([0.1] * 20 + [5.0] * 20, 0.02), TEACHER.changed(reward_weight=0)
    assert ending(paid(drifting, [0.3] * 40), TEACHER) == (None, None)
    assert ending(paid(drifting, np.linspace(0, 1, 40)), ignoring) == ("collapsed", 25)
    falling = paid(divergences([0.1] * 40), [0.7] * 20 + [0.1] * 20)
    assert ending(falling, ignoring) == (None, None) and ending(falling, TEACHER)[0] == "collapsed"


def test_the_plan_counts_a_teachers_factors_or_its_engine(local, expert):
    def plan(key):
        return json.loads(nibble_command("plan", "recipe.yaml", "--json", key).stdout)

    held, apart = plan(f"dapo.teacher.adapter={expert}"), plan("dapo.teacher.base=tiny-glm")
    stored = sum(
        one.nbytes
        for name, one in stored_in(expert).items()
        if "experts.up_proj.lora_A" not in name or "shared" in name
    )
    assert held["trainer"]["adapter_bytes"] - apart["trainer"]["adapter_bytes"] == stored and "teacher" not in held
    assert apart["needed_bytes"] - held["needed_bytes"] == pytest.approx(
        apart["teacher"]["total_bytes"], abs=2 * stored
    )


@pytest.mark.slow
def test_a_teacher_on_sglang_teaches_as_the_same_one_in_the_trainer_does(local, expert):
    keys = ["recipe.yaml", "model.quant=none", "model.dtype=fp32", "dapo.steps=2", f"dapo.teacher.adapter={expert}"]
    local.train(*keys[1:])
    apart = ["dapo.teacher.base=tiny-glm", "dapo.teacher.quant=none", "dapo.teacher.engine=sglang", "run_dir=apart"]
    Command("train", *keys, *apart).finish()
    held, served = ([row[KL] for row in read_metrics(Path(name))] for name in ("run", "apart"))
    assert served == pytest.approx(held, rel=1e-3) and Path("apart/engines/teacher-0.log").exists()
