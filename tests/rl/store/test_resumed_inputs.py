"""What a resume refuses, what it records, and what it takes from the first launch."""

import datetime
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from transformers import AutoTokenizer

from nibble.core.errors import InputError
from nibble.policy.base import source
from nibble.rl.store import pins
from nibble.rl.store.run_folder import RunFolder
from tests.rl.store.test_run_folder import recipe_for, take_step
from tests.support.builders import edit_json, nibble_command
from tests.support.wandb_files import wandb_history

pytest_plugins = ["tests.support.without_ray"]

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture
def base(tmp_path):
    folder = shutil.copytree(source.find_source("tiny-glm").folder, tmp_path / "base")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def launch(tmp_path, *overrides):
    """Takes one more step. Gives the folder, and the changes that it found."""
    with (folder := RunFolder(recipe_for(tmp_path, *overrides))).opened():
        changes = folder.recipe_changes()
        folder.write_recipe()
        take_step(folder, "dapo", len(folder.rows) + 1)
    return folder, changes


def swap_two_ids(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["~"], vocabulary["^"] = vocabulary["^"], vocabulary["~"]


@pytest.mark.parametrize(
    "change",
    [
        swap_two_ids,
        lambda tokenizer: tokenizer["added_tokens"].pop(),
        lambda tokenizer: tokenizer.update(normalizer={"type": "Lowercase"}),
        lambda tokenizer: tokenizer["pre_tokenizer"].update(add_prefix_space=True),
    ],
)
def test_a_tokenizer_that_gives_other_ids_is_refused(tmp_path, base, change):
    launch(tmp_path, f"model.base={base}")
    change(tokenizer := json.loads((base / "tokenizer.json").read_text()))
    (base / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="a tokenizer that gives other ids"):
        launch(tmp_path, f"model.base={base}")


def test_saving_the_tokenizer_again_changes_nothing_and_another_template_begins_a_history(tmp_path, base):
    launch(tmp_path, f"model.base={base}")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=2)  # These settings are saved with it.
    tokenizer.save_pretrained(base)
    assert (base / "chat_template.jinja").read_text() == TEMPLATE
    assert launch(tmp_path, f"model.base={base}")[1] == []
    (base / "chat_template.jinja").write_text(f"{TEMPLATE}>")
    folder, changes = launch(tmp_path, f"model.base={base}")
    assert changes == ["chat.template, which the base supplies with its end tokens, has changed"]
    assert list(map(len, folder.histories())) == [2, 1]


def test_a_change_in_the_file_of_chat_template_begins_a_history(tmp_path):
    for text in (TEMPLATE, TEMPLATE, f"{TEMPLATE}>"):
        Path("own.jinja").write_text(text)
        folder, _ = launch(tmp_path, "chat.template=own.jinja")
    assert list(map(len, folder.histories())) == [2, 1]


def test_other_sft_data_is_recorded_and_the_rewards_stay_comparable(tmp_path):
    for text in ("one", "two"):
        Path("rows.jsonl").write_text(text)
        folder, changes = launch(tmp_path, "sft.data=rows.jsonl")
    assert changes == ["sft.data names a file whose content has changed"] and len(folder.histories()) == 1


def test_a_hub_id_stays_at_the_commit_that_the_run_began_with(task, tmp_path, base, oracle, monkeypatch):
    def download(repository, revision, **patterns):
        assert repository == "someone/tiny"
        return tmp_path / (branches.get(revision or "main") or revision)

    first, second = "a" * 40, "b" * 40
    shutil.copytree(base, tmp_path / first)
    shutil.copytree(oracle.base, tmp_path / second)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    branches, key = {"main": first}, "model.base=someone/tiny"
    task.train(key, "sft=null", "dapo.steps=1")
    branches["main"] = second
    source._download.cache_clear()

    log = task.train(key, "sft=null", "dapo.steps=2").stderr
    assert log.count("another recipe") == 1
    task.evaluate(key)
    assert [recipe.model.base for recipe in task.started] == [f"someone/tiny@{first}"] * 3
    nibble_command("export", "run", "merged", "--as", "merged-bf16")
    nibble_command("export", "run", "peft", "--as", "peft")
    config = json.loads(Path("peft/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/tiny", first)
    assert "other weights" in task.train(f"{key}@{second}", "sft=null", status=2).stderr


def test_the_day_of_the_first_launch_is_kept_until_the_recipe_names_another(task, monkeypatch):
    class Later(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date(2100, 1, 1)

    task.train("sft=null", "dapo.steps=1")
    began = task.started[0].chat.date
    assert datetime.date.today() - began <= datetime.timedelta(days=1)
    monkeypatch.setattr(pins, "datetime", type("module", (), {"date": Later}))
    assert "chat.date" not in task.train("sft=null", "dapo.steps=2").stderr
    task.evaluate()
    task.evaluate("--checkpoint", "base", "run_dir=none")
    assert [recipe.chat.date for recipe in task.started] == [began, began, began, Later.today()]
    assert f"chat.date was {began}, and is now 2020-02-02" in task.train("sft=null", "chat.date=2020-02-02").stderr


def test_a_copy_gets_its_own_wandb_run_with_every_step_and_a_move_keeps_its_run(task):
    def run_id(name):
        return json.loads(Path(name, "run.json").read_text())["id"]

    keys = "sft=null", "wandb.mode=offline", "eval.episodes=0"
    task.train(*keys, "dapo.steps=1")
    original = run_id("run")
    shutil.copytree("run", "copy", symlinks=True)
    shutil.move("run", "moved")
    task.train(*keys, "dapo.steps=1", "run_dir=moved")
    task.train(*keys, "dapo.steps=2", "run_dir=copy")
    assert run_id("moved") == original != run_id("copy")
    (sent,) = Path("copy").glob(f"wandb/offline-*/run-{run_id('copy')}.wandb")
    assert [line["step"] for line in wandb_history(sent)] == [1, 2]


@pytest.mark.parametrize("own", [None, "before", "meanwhile"])
def test_a_refused_launch_deletes_only_what_it_made(tmp_path, own):
    run = tmp_path / "new" / "run"
    if own == "before":
        (run / "wandb").mkdir(parents=True)
    with pytest.raises(InputError), (folder := RunFolder(recipe_for(tmp_path, f"run_dir={run}"))).opened():
        folder.write_recipe()
        if own == "meanwhile":
            (run / "notes.txt").write_text("mine")
        raise InputError
    left = {None: [], "before": ["new", "run", "wandb"], "meanwhile": ["new", "notes.txt", "run"]}
    assert sorted(path.name for path in tmp_path.rglob("*")) == left[own]
