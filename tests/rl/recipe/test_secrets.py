"""A key reaches the environment, and nothing else."""

import json
import sys
from pathlib import Path

import pytest
import yaml

import nibble
from nibble.core.errors import InputError
from nibble.rl.recipe import masking
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.recipe.stored import dump_recipe, shown_recipe
from nibble.rl.store.run_folder import RunFolder
from tests.rl.store.test_run_folder import recipe_for, take_step
from tests.support.builders import nibble_command
from tests.support.without_ray import files_with

pytest_plugins = ["tests.support.without_ray"]

SECRET = "zq81-Secret/9"
TALKATIVE = """
import sys
from game import Game

class Talkative(Game):
    def __init__(self, api_key, header, password, fails=False):
        assert (api_key, header, password) == ("fixture-third-key", "Key fixture-third-key", "literal-77")
        if fails:
            raise ValueError(f"401 for {header} and {password}")
        self.said = f"{header} {password}"

    def reset(self, *, seed=None, options=None):
        return f"{self.said} >", {}
"""


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_stand_ins", {})


def talkative():
    Path("talkative.py").write_text(TALKATIVE)
    return "env.id=talkative.py:Talkative", "env.args.header=Key ${.api_key}", "env.args.password=literal-77"


def test_a_run_stores_sends_and_reports_no_secret_and_opens_without_the_variable(task, monkeypatch):
    keys = *talkative(), "wandb.mode=offline", "sft=null", "dapo.steps=1"
    monkeypatch.setattr(sys, "argv", ["nibble", "train", *keys])
    log = task.train(*keys).stderr
    monkeypatch.delenv("JUDGE_KEY")
    nibble_command("export", "run", "run/peft", "--as", "peft")
    nibble_command("report", "run", "--out", "run/report.html")
    assert yaml.safe_load(Path("run/recipe.yaml").read_text())["env"]["args"] == {
        "api_key": "${oc.env:JUDGE_KEY}",
        "header": "Key ${.api_key}",
        "password": "<masked>",
    }
    for secret in ("fixture-third-key", "literal-77"):
        assert secret not in log and not files_with(secret, "run")
    assert {".json", ".html", ".jsonl"} <= {path.suffix for path in files_with("Key ${oc.env:JUDGE_KEY}", "run")}
    assert ".wandb" in {path.suffix for path in files_with("${oc.env:JUDGE_KEY}", "run")}


def test_an_error_that_quotes_a_secret_is_shown_without_it(task):
    keys = *talkative(), "env.args.fails=true"
    with pytest.raises(InputError, match=r"401 for Key \$\{oc.env:JUDGE_KEY\} and <masked>"):
        nibble.train("recipe.yaml", *keys)


def test_what_is_printed_meanwhile_holds_none(monkeypatch, capsys):
    monkeypatch.setenv("JUDGE", SECRET)
    load_recipe("mario-tiny", ["env.args.judge=${oc.env:JUDGE}"])
    with masking.secrets_hidden():
        print(f"{SECRET} in ?k=zq81-Secret%2F9", file=sys.stderr)
    assert capsys.readouterr().err == "${oc.env:JUDGE} in ?k=${oc.env:JUDGE}\n"


@pytest.mark.parametrize(
    "overrides",
    [
        ["env.args.judge=${oc.env:JUDGE}"],
        ["env.args.url=https://host/v1?k=${oc.env:JUDGE}&n=1"],
        ["env.args.judges=[{name: a, with: '${oc.env:JUDGE}'}]"],
        ["env.args.a=${oc.env:JUDGE}", "eval.args=${env.args}", "chat.system=Say ${env.args.a}, not \\${this}"],
        ["env.args.a=${oc.decode:${oc.env:JUDGES}}"],
        ["env.args.api_key=${oc.env:JUDGE,zq81-default}"],
        ["rollout.sglang.flags=[--hf, '${oc.env:JUDGE}']"],
    ],
)
def test_a_variable_is_stored_as_its_reference(overrides, monkeypatch):
    monkeypatch.setenv("JUDGE", SECRET)
    monkeypatch.setenv("JUDGES", f"{{first: '{SECRET}'}}")
    recipe = load_recipe("mario-tiny", overrides)
    Path("stored.yaml").write_text(stored := dump_recipe(recipe))
    assert SECRET in repr(recipe) and "zq81" not in stored + json.dumps(shown_recipe(recipe))
    assert load_recipe("stored.yaml") == recipe


@pytest.mark.parametrize(
    "override",
    [
        *(f"env.args.{name}={SECRET}" for name in ("key", "apiKey", "HF_TOKEN", "client_secret", "db.password")),
        f"env.args.headers={{Authorization: Bearer {SECRET}}}",
        f"env.args.api_keys=[{SECRET}]",
        f"env.args.credentials={{user: {SECRET}}}",
        "env.args.database=postgres://me:zq81@host/db",
        "env.args.url=https://host/v1?model=a&api-key=zq81",
        f"rollout.sglang.flags=[--hf-token, {SECRET}]",
        f"chat.options.token={SECRET}",
    ],
)
def test_a_literal_is_masked_and_the_stored_recipe_asks_for_it(override):
    recipe = load_recipe("mario-tiny", [override])
    Path("stored.yaml").write_text(stored := dump_recipe(recipe))
    assert "zq81" in repr(recipe) and "zq81" not in stored + json.dumps(shown_recipe(recipe))
    with pytest.raises(InputError, match="was masked when it was stored: give it as an override"):
        load_recipe("stored.yaml")
    assert load_recipe("stored.yaml", [override]) == recipe


def test_what_only_looks_like_a_secret_is_kept():
    args = dict.fromkeys(("answer_key", "eos_token", "stop_tokens", "key_color", "monkey", "tokenizer"), "solution-1")
    args |= {"secret": 42, "max_tokens": 5, "url": "http://me@host:80/?sort_key=a", "rule": "Bearer of news"}
    assert shown_recipe(load_recipe("mario-tiny", [f"env.args={json.dumps(args)}"]))["env"]["args"] == args


@pytest.mark.parametrize(
    "overrides",
    [
        [f"env.api_key={SECRET}"],
        ["env.args.api_key=", SECRET],
        [f"env.args.api_key=${{{SECRET}"],
        ["seed=${oc.env:JUDGE}"],
        [f"env.args.token={SECRET}", "seed=${env.args.token}"],
        ["seed=http://me:zq81@host"],
    ],
)
def test_a_refused_recipe_repeats_none(overrides, monkeypatch):
    monkeypatch.setenv("JUDGE", SECRET)
    assert "zq81" not in nibble_command("plan", "mario-tiny", *overrides, status=2).stderr


@pytest.mark.parametrize(
    ("override", "changes"),
    [
        ("env.args.api_key=${oc.env:VALUE}", []),
        ("env.args.header=Key ${oc.env:MY_TOKEN}", []),
        ("env.args.password=VALUE", []),
        ("env.args.url=http://me:VALUE@host", []),
        ("env.args.level=${oc.env:VALUE}", ["env.args.level reads the variable VALUE, whose value has changed"]),
        ("env.args.secret=${oc.decode:${oc.env:STEP}}", ["env.args.secret was 1, and is now 2"]),
    ],
)
def test_a_new_key_is_no_new_task_but_another_variable_is(tmp_path, monkeypatch, override, changes):
    for step, value in enumerate(["zq81-one", "zq81-two"], 1):
        monkeypatch.setenv("VALUE", value)
        monkeypatch.setenv("MY_TOKEN", value)
        monkeypatch.setenv("STEP", str(step))
        recipe = recipe_for(tmp_path, override if "$" in override else override.replace("VALUE", value))
        with (folder := RunFolder(recipe)).opened():
            found = folder.recipe_changes()
            folder.write_recipe()
            take_step(folder, "dapo", step)
    assert found == changes and len(folder.histories()) == 1 + len(changes)
    assert not files_with("zq81", folder.path)


def test_paths_and_numbers_from_variables_keep_a_run_usable(task, monkeypatch):
    variables = {"OUT": str(Path.cwd()), "BASE": "tiny-glm", "SEED": "3"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    task.train("run_dir=${oc.env:OUT}/x", "model.base=${oc.env:BASE}", "seed=${oc.env:SEED}", "dapo=null")
    for name in variables:
        monkeypatch.delenv(name)
    nibble_command("export", "x", "merged", "--as", "merged-bf16")
    assert "another recipe" not in task.train("run_dir=x", "seed=3", "dapo=null").stderr


def test_a_key_that_only_the_users_code_reads_is_hidden_too(task, monkeypatch):
    monkeypatch.setenv("OTHER_JUDGE_API_KEY", key := "sk-read-by-the-reward-1")
    code = "import os\ndef reward(reply):\n    raise ValueError(os.environ['OTHER_JUDGE_API_KEY'])"
    Path("score.py").write_text(code)
    Path("tasks.jsonl").write_text('{"prompt": "run >"}')
    env = "env={id: nibble/Prompts-v0, args: {data: tasks.jsonl, reward: 'score.py:reward'}}"
    log = task.train(env, "sft=null", status=1).stderr
    assert "ValueError: ${oc.env:OTHER_JUDGE_API_KEY}" in log and key not in log and not files_with(key, "run")
