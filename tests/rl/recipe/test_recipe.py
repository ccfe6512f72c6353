import subprocess
import sys

import pytest
from typer.testing import CliRunner

import nibble
from nibble.rl.commands.cli import app
from nibble.rl.recipe.loading import load_recipe, shipped_recipes

ON_SGLANG = ["mario-tiny", "rollout.engine=sglang"]


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_loads(name):
    assert load_recipe(name).run_dir.endswith(name)


def test_overrides_replace_keys_and_whole_sections():
    recipe = load_recipe("mario-tiny", ["dapo.lr=1e-3", "sft=null", "model.lora={rank: 4}", "env.args.level=2-1"])
    assert (recipe.dapo.lr, recipe.dapo.groups, recipe.sft) == (0.001, 4, None)
    assert (recipe.model.lora.rank, recipe.model.lora.alpha, recipe.env.args) == (4, 32, {"level": "2-1"})


def test_a_stop_string_may_hold_a_newline_or_latex():
    assert load_recipe("mario-tiny", [r'rollout.stop=["\n\n", \newpage]']).rollout.stop == ("\n\n", r"\newpage")


def test_the_defaults_suit_a_real_model(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("run_dir: r\nmodel: {base: b}\nenv: {id: e}\nsft: {}\ndapo: {}\n")
    recipe = load_recipe(str(path))
    assert (recipe.sft.lr, recipe.dapo.lr, recipe.rollout.max_tokens, recipe.dapo.entropy) == (1e-4, 1e-5, 256, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yaml"], "absent.yaml is not a file"),
        (["mario-tiny", "dapo.lrr=1"], "dapo.lrr is not a recipe key"),
        (["mario-tiny", "dapo.lr=fast"], "dapo.lr is 'fast'"),
        (["mario-tiny", "dapo.lr=.nan"], "dapo.lr is nan"),
        (["mario-tiny", "dapo.steps=yes"], "does not take true or false"),
        (["mario-tiny", "dapo.lr"], "dotted.key=value"),
        (["mario-tiny", "seed=[1"], "cannot read"),
        (["mario-tiny", "model={}"], "model.base is required"),
        (["mario-tiny", "model.base=/absent"], "/absent, which is not a folder"),
        (["mario-tiny", "model.warm_start=/absent"], "/absent is not an adapter"),
        (["mario-tiny", "model.lora.targets=[router]"], "'router'"),
        (["mario-tiny", "trainer.tp=2"], "The nearest that works is trainer.ranks="),
        (["mario-tiny", "plan.gpu=B2000"], "give a size in GB, or one of B200"),
        (["mario-tiny", "plan.gpu=0"], "give a size in GB"),
        (["mario-tiny", "plan.gpu=0.5"], "does not fit plan.gpu"),
        (["mario-tiny", "rollout.gpus=2"], "the embedded engine uses one GPU"),
        (["mario-tiny", "dapo.mask_truncated=true"], "rollout.max_tokens=1 cuts off every reply"),
        (["mario-tiny", r"rollout.stop=[\n\n]"], "a backslash and an n, and not a newline"),
        (["mario-tiny", "rollout.min_p=0.1"], "nibble has no such option"),
        (["mario-tiny", "rollout.colocate=true"], "colocate is for servers that nibble launches"),
        (["glm-5.2-mario-one-node", "rollout.overlap=true"], "turn off colocate or overlap"),
        (["glm-5.2-mario-one-node", "rollout.replicas=2"], "need 16 GPUs, and the trainer has 8"),
        ([*ON_SGLANG, "model.quant=nf4"], "set model.quant=nvfp4"),
        ([*ON_SGLANG, "rollout.sglang.python=/absent"], "run `make sglang`"),
        ([*ON_SGLANG, "rollout.sglang.urls=[localhost]"], "write it as http://host:port"),
        ([*ON_SGLANG, "rollout.sglang.urls=['http://a:1', 'http://b:1']"], "set rollout.replicas=2"),
        (["mario-tiny", "wandb.project=team/project"], "wandb.project is 'team/project'"),
        (["mario-tiny", "model.lora.targets=[mlp]", "model.lora.targets.x=1"], "cannot apply the override"),
        (["mario-tiny", "env=null"], "need an environment"),
        (["mario-tiny", "sft.steps=0", "dapo=null"], "nothing to train"),
        (["mario-tiny", "sft.data=absent.jsonl"], "absent.jsonl"),
    ],
)
def test_bad_input_gets_status_2_and_a_message_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["train", *arguments], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "key",
    ["flags=[--api-key, hunter2]", "flags=[--admin-api=hunter2]", "urls=['http://me:hunter2@a']", "api_key=hunter2"],
)
def test_a_servers_key_in_a_recipe_is_refused_and_not_repeated(key):
    with pytest.raises(nibble.InputError) as raised:
        load_recipe("mario-tiny", ["rollout.engine=sglang", f"rollout.sglang.{key}"])
    assert "hunter2" not in str(raised.value)


def test_a_job_needs_an_absolute_run_dir(monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(nibble.InputError, match="give an absolute path"):
        nibble.train("mario-tiny")


def modules_loaded_by(*arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    return result.returncode, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["train", "mario-tiny", "oops=1"], 2)])
def test_help_and_recipe_errors_load_neither_torch_nor_ray(arguments, status):
    found, modules = modules_loaded_by("-m", "nibble", *arguments)
    assert found == status and "typer" in modules
    assert not modules & {"torch", "ray"}
