import hashlib
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from nibble.core.errors import CheckFailed, InputError
from nibble.policy.base.source import find_source
from nibble.policy.lora.files import read_adapter, write_adapter
from nibble.policy.settings import AdapterSpec, LoraSettings
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.recipe.stored import dump_recipe
from nibble.rl.steps import steps_left
from nibble.rl.store import run_folder
from nibble.rl.store.checkpoints import Checkpoint
from nibble.rl.store.retention import best_evaluated
from nibble.rl.store.run_folder import RunFolder, best_checkpoint
from tests.support.builders import edit_json, make_trainer, model_settings
from tests.support.models.stock_models import make_stock


def recipe_for(tmp_path, *overrides):
    basics = [f"run_dir={tmp_path / 'run'}", "sft.steps=2", "dapo.steps=9", "checkpoint.keep=2"]
    return load_recipe("mario-tiny", [*basics, "dapo.target={metric: x, value: 0.5, steps: 2}", *overrides])


def checksums_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "checkpoint.json")
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def take_step(folder, stage, step, save=True, x=0, is_final=True, **metrics):
    def fill(draft):
        write_adapter(
            draft / "adapter",
            AdapterSpec(LoraSettings()),
            {f"{stage} {step}": (4,)},
            torch.float32,
            [(f"{stage} {step}", torch.ones(4))],
        )
        save_file({}, draft / "optimizer.safetensors")
        return checksums_in(draft)

    folder.append({"stage": stage, "step": step, "x": x, **metrics})
    if save:
        folder.save_checkpoint(stage, step, fill)
    folder.prune(is_final)


def checkpoints_of(folder):
    return sorted(path.name for path in (folder.path / "checkpoints").iterdir())


@pytest.fixture
def interrupted(tmp_path):
    """A run killed in DAPO's third step, while it wrote a line. Its last checkpoint is of the first."""
    folder = RunFolder(recipe_for(tmp_path))
    with folder.opened():
        for stage, step in [("sft", 1), ("sft", 2), ("dapo", 1)]:
            take_step(folder, stage, step)
        take_step(folder, "dapo", 2, save=False)
    with (folder.path / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "dapo", "st')
    return folder


def test_a_resume_goes_back_to_the_last_checkpoint(tmp_path, interrupted):
    recipe = recipe_for(tmp_path)
    folder = RunFolder(recipe)
    with folder.opened():
        assert (steps_left(recipe, folder, "sft"), steps_left(recipe, folder, "dapo")) == (range(0), range(2, 10))
    lines = map(json.loads, (folder.path / "metrics.jsonl").read_text().splitlines())
    assert [(row["stage"], row["step"]) for row in lines] == [("sft", 1), ("sft", 2), ("dapo", 1)]
    assert sorted(path.name for path in (folder.path / "checkpoints").iterdir()) == ["dapo-000001", "sft-000002"]
    assert list(read_adapter(folder.path / "adapter")) == ["dapo 1"]
    assert folder.run_id == interrupted.run_id


def test_a_save_that_fails_leaves_the_older_checkpoints(tmp_path, interrupted):
    def fill_the_disk(draft):
        (draft / "half").write_text("")
        raise OSError("No space left on device")

    with pytest.raises(InputError, match="not an adapter"):
        interrupted.save_checkpoint("dapo", 2, lambda draft: {})
    with pytest.raises(OSError):
        interrupted.save_checkpoint("dapo", 2, fill_the_disk)
    folder = RunFolder(recipe_for(tmp_path))
    assert (folder.checkpoint.stage, folder.checkpoint.step) == ("dapo", 1)
    with folder.opened():
        take_step(folder, "dapo", 2)
    assert not (folder.checkpoint.folder / "half").exists()


def test_a_full_disk_is_explained_with_the_checkpoint_that_stands(tmp_path, interrupted):
    trainer = make_trainer(model_settings())

    def save_to_a_full_disk(draft):
        (draft / "optimizer.safetensors").symlink_to("/dev/full")
        return trainer.save(draft)

    message = r"No space left.* goes on from checkpoint .*dapo-000001"
    with pytest.raises(CheckFailed, match=message), (folder := RunFolder(recipe_for(tmp_path))).opened():
        folder.save_checkpoint("dapo", 2, save_to_a_full_disk)
    assert checkpoints_of(folder) == ["dapo-000001", "sft-000002"] and not folder.checkpoint.damage()


def test_a_save_has_the_checksum_of_every_file_without_reading_the_tensors_back(tmp_path, interrupted, monkeypatch):
    read, file_digest = [], hashlib.file_digest
    trainer = make_trainer(model_settings())
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: read.append(file.name) or file_digest(file, kind))
    interrupted.save_checkpoint("dapo", 2, trainer.save)
    folder = interrupted.checkpoint.folder
    stored = json.loads((folder / "checkpoint.json").read_text())
    assert stored["sha256"] == checksums_in(folder) and len(stored["sha256"]) == 4 and stored["format_version"] == 1
    assert not [name for name in read if name.endswith(".safetensors")]


DAMAGES = {
    "cut short": ("adapter/adapter.safetensors", lambda data: data[:-1]),
    "a bit flipped": ("adapter/adapter.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "another alpha": ("adapter/adapter.json", lambda data: data.replace(b"32.0", b"33.0")),
    "no optimizer": ("optimizer.safetensors", lambda data: b""),
    "no state": ("checkpoint.json", lambda data: b"\0" * len(data)),
}


def damage(checkpoint, kind):
    name, change = DAMAGES[kind]
    (checkpoint / name).write_bytes(change((checkpoint / name).read_bytes()))


@pytest.mark.parametrize("kind", DAMAGES)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_named_and_used(
    tmp_path, interrupted, kind, monkeypatch
):
    monkeypatch.setattr(run_folder.log, "warning", (warnings := []).append)
    damage(interrupted.checkpoint.folder, kind)
    with (folder := RunFolder(recipe_for(tmp_path))).opened():
        assert re.search(r"dapo-000001 is damaged .*sft-000002 is used", *warnings)
        assert list(read_adapter(folder.path / "adapter")) == ["sft 2"] and len(folder.rows) == 2
        take_step(folder, "dapo", 1)
    assert checkpoints_of(folder) == ["dapo-000001", "dapo-000001.damaged", "sft-000002"]


def test_with_every_checkpoint_damaged_nothing_is_touched(tmp_path, interrupted):
    for name in checkpoints_of(interrupted):
        damage(interrupted.path / "checkpoints" / name, "a bit flipped")
    with pytest.raises(InputError, match="dapo-000001 is damaged"), RunFolder(recipe_for(tmp_path)).opened():
        pass
    assert list(read_adapter(interrupted.path / "adapter")) == ["dapo 1"]
    assert checkpoints_of(interrupted) == ["dapo-000001", "sft-000002"]


def test_a_checkpoint_without_checksums_opens_and_one_of_a_later_format_is_refused(tmp_path, interrupted):
    path = interrupted.checkpoint.folder / "checkpoint.json"
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "sha256"}))
    with (folder := RunFolder(recipe_for(tmp_path))).opened():
        assert folder.checkpoint == interrupted.checkpoint
    edit_json(path, format_version=2)
    with pytest.raises(InputError, match="upgrade nibble"):
        RunFolder(recipe_for(tmp_path))


def test_the_newest_the_best_and_the_last_healthy_are_kept_across_resumes(tmp_path):
    steps = [("sft", 2, {"eval/reward": 1}), ("dapo", 1, {"eval/reward": 3}), ("dapo", 2, {"eval/reward": 2})]
    steps += [("dapo", step, {"guard/unhealthy_steps": max(step - 4, 0)}) for step in range(3, 8)]
    steps += [("dapo", step, {}) for step in range(8, 14)]
    kept = []
    for stage, step, metrics in steps:
        with (folder := RunFolder(recipe_for(tmp_path))).opened():
            take_step(folder, stage, step, is_final=False, **metrics)
        kept.append([int(name[-2:]) for name in checkpoints_of(folder) if name.startswith("dapo")])
    # Step 5 is the first to show a sign, and it played with the adapter of step 4.
    assert kept[3:9] == [[1, 2, 3], [1, 3, 4], [1, 3, 4, 5], [1, 3, 5, 6], [1, 3, 6, 7], [1, 3, 7, 8]]
    # Step 12 is the fifth healthy one in a row, and step 13 plays with its adapter.
    assert kept[9:] == [[1, 3, 8, 9], [1, 3, 9, 10], [1, 3, 10, 11], [1, 3, 11, 12], [1, 12, 13]]
    assert "sft-000002" not in checkpoints_of(folder)


def test_a_collapsed_policy_that_strays_for_two_steps_has_not_recovered(tmp_path):
    """The counts are of mario-tiny at a learning rate of 0.3, which repeats one episode from step 3 on."""
    counts = [0, 0, 1, 2, 3, 0, 0, 1, 2, 3, 4, 0, 0, 1, 2, 3, 4, 5]
    with (folder := RunFolder(recipe_for(tmp_path))).opened():
        for step, count in enumerate(counts, 1):
            take_step(folder, "dapo", step, is_final=False, **{"guard/unhealthy_steps": count})
        assert folder.go_back_to_healthy().step == 1


def test_with_overlap_a_checkpoint_is_judged_two_steps_later(tmp_path):
    """Step 6 is the first to show a sign, and it played with the adapter of step 4."""
    with (folder := RunFolder(recipe_for(tmp_path, "checkpoint.keep=1"))).opened():
        for step in range(1, 9):
            metrics = {"rollout/version_lag": int(step > 1), "guard/unhealthy_steps": max(step - 5, 0)}
            take_step(folder, "dapo", step, is_final=False, **metrics)
        assert folder.go_back_to_healthy().step == 3


def test_after_a_collapse_the_best_is_the_one_that_the_run_went_back_to(tmp_path):
    rewards = [0.6] * 15 + [0.3] * 4 + [0.9] * 6 + [0.1] * 5  # Only later steps show how good step 20 is.
    with (folder := RunFolder(recipe_for(tmp_path))).opened():
        for step, reward in enumerate(rewards, start=1):
            metrics = {"rollout/raw_reward": reward, "guard/unhealthy_steps": max(step - 25, 0)}
            take_step(folder, "dapo", step, save=step % 10 == 0, is_final=False, **metrics)
        assert folder.go_back_to_healthy(to_best=True).step == 20
    assert best_checkpoint(folder.path).step == 20


def test_no_decision_is_read_back_from_a_log(tmp_path):
    for args, rewards in [("{}", {1: 9}), ("{level: 2-1}", {2: 2, 3: 1})]:
        with (folder := RunFolder(recipe := recipe_for(tmp_path, f"eval.args={args}"))).opened():
            folder.write_recipe()
            for step, reward in rewards.items():
                take_step(folder, "dapo", step, **{"eval/reward": reward})
    metrics = (folder.path / "metrics.jsonl").read_text()
    (folder.path / "changes.jsonl").unlink()
    (folder.path / "metrics.jsonl").write_text("not JSON\n")
    assert best_checkpoint(folder.path).step == 2
    with (folder := RunFolder(recipe)).opened():
        assert folder.best_checkpoint().step == 2 and (folder.path / "metrics.jsonl").read_text() == metrics


def test_evaluations_of_other_tasks_are_not_compared(tmp_path):
    for args, rewards in [("{}", {1: 9, 2: 8}), ("{level: 2-1}", {3: 2, 4: 1, 5: 0})]:
        with (folder := RunFolder(recipe_for(tmp_path, "checkpoint.keep=1", f"eval.args={args}"))).opened():
            folder.write_recipe()
            for step, reward in rewards.items():
                take_step(folder, "dapo", step, **{"eval/reward": reward})
    assert checkpoints_of(folder) == ["dapo-000001", "dapo-000003", "dapo-000005"]
    assert folder.best_checkpoint().step == 3


@pytest.mark.parametrize("key", ["rollout.top_p=0.9", "rollout.top_k=5", "rollout.stop=[END]"])
def test_rewards_under_another_sampling_are_not_compared(tmp_path, key):
    for step, keys in enumerate([(), (key,), (key,), ()], 1):
        with (folder := RunFolder(recipe_for(tmp_path, *keys))).opened():
            take_step(folder, "dapo", step)
    assert list(map(len, folder.histories())) == [1, 2, 1]


def test_a_start_that_a_killed_launch_left_is_not_gone_back_to(tmp_path):
    with (folder := RunFolder(recipe_for(tmp_path))).opened():
        folder.save_start(make_trainer(model_settings()).save)
    with (folder := RunFolder(recipe_for(tmp_path))).opened():
        assert folder.go_back_to_healthy() is None


def test_a_base_may_move_but_its_config_may_not_change(tmp_path, interrupted):
    config = shutil.copytree(find_source("tiny-glm").folder, tmp_path / "moved") / "config.json"
    recipe = recipe_for(tmp_path, f"model.base={config.parent}")
    assert RunFolder(recipe).checkpoint == interrupted.checkpoint
    interrupted.write_recipe()
    edit_json(config, pretraining_note="")
    assert "the base's config.pretraining_note has been added" in RunFolder(recipe).recipe_changes()
    config.write_text(json.dumps(json.loads(config.read_text()) | {"index_topk": 8}))
    with pytest.raises(InputError, match="index_topk as 16, not 8"):
        RunFolder(recipe)


def test_the_target_needs_its_mean_over_enough_dapo_steps(tmp_path):
    recipe = recipe_for(tmp_path)
    folder, left = RunFolder(recipe), []
    with folder.opened():
        for stage, step, x in [("sft", 2, 9), ("dapo", 1, 0.9), ("dapo", 2, 0), ("dapo", 3, 1)]:
            take_step(folder, stage, step, x=x)
            left.append(len(steps_left(recipe, folder, "dapo")))
    assert left == [9, 8, 7, 0]


@pytest.mark.parametrize(
    "override", ["model.lora.rank=4", "model.lora.alpha=1", "model.layers=1", "model.quant=nf4", "model.base"]
)
def test_a_resume_with_another_model_is_refused(tmp_path, interrupted, oracle, override):
    override += f"={oracle.base}" * (override == "model.base")
    with pytest.raises(InputError, match=f"trained with {override.partition('=')[0]}"):
        RunFolder(recipe_for(tmp_path, override))


@pytest.mark.parametrize("is_older", [True, False])
def test_a_dense_base_that_was_trained_unquantized_is_not_quantized_by_a_resume(tmp_path, is_older):
    make_stock("llama").save_pretrained(tmp_path / "base")
    plain, quantized = (
        recipe_for(tmp_path, f"model.base={tmp_path / 'base'}", f"model.quant={one}") for one in ("auto", "nf4")
    )
    assert training_job(quantized).model.quant == "nf4"
    with (folder := RunFolder(plain)).opened():
        folder.write_recipe()
        take_step(folder, "sft", 1)
    if is_older:  # It stored the key, and ignored it.
        (folder.path / "recipe.yaml").write_text(dump_recipe(quantized))
        assert training_job(quantized).model.quant == "auto" and RunFolder(quantized).checkpoint.step == 1
    else:
        with pytest.raises(InputError, match=r"trained with model\.quant as none, not nf4"):
            RunFolder(quantized)


def test_other_changes_are_recorded_with_the_step_that_they_follow(tmp_path, interrupted):
    interrupted.write_recipe()
    for _ in range(2):
        RunFolder(recipe_for(tmp_path, "dapo.lr=1e-6")).write_recipe()
    change = {"stage": "dapo", "step": 1, "changes": ["dapo.lr was 0.0005, and is now 1e-06"]}
    assert json.loads((interrupted.path / "changes.jsonl").read_text()) == change


def test_more_sft_after_dapo_has_begun_is_refused(tmp_path, interrupted):
    recipe = recipe_for(tmp_path, "sft.steps=5")
    folder = RunFolder(recipe)
    with folder.opened(), pytest.raises(InputError, match=r"set sft\.steps=2"):
        steps_left(recipe, folder, "sft")


def test_a_second_process_is_refused(tmp_path, interrupted):
    with (
        interrupted.opened(),
        pytest.raises(InputError, match="another process"),
        RunFolder(recipe_for(tmp_path)).opened(),
    ):
        pass


def test_nothing_of_the_users_is_overwritten(tmp_path, interrupted):
    (interrupted.path / "checkpoints").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="an adapter but no checkpoint"), RunFolder(recipe_for(tmp_path)).opened():
        pass
    (interrupted.path / "run.json").unlink()
    with pytest.raises(InputError, match="is not a nibble run"):
        RunFolder(recipe_for(tmp_path))


@pytest.mark.parametrize(("later", "best"), [(1.857142857142857, 2), (1.85714, 1)])
def test_of_evaluations_that_differ_only_by_rounding_the_newest_is_best(tmp_path, later, best):
    rows = [{"stage": "dapo", "step": step, "eval/reward": reward} for step, reward in ((1, 13 / 7), (2, later))]
    assert best_evaluated([Checkpoint(tmp_path / str(step), "dapo", step) for step in (1, 2)], rows).step == best
