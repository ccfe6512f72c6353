"""One short run of `nibble train mario-tiny`, on Ray, Megatron, the emulator and wandb, and what it leaves."""

import json

import gymnasium
import pytest
from PIL import Image
from safetensors.numpy import load_file

import nibble  # noqa: F401
from nibble.rl.recipe.loading import load_recipe
from tests.envs.test_mario import assert_replays_in_the_unmodified_game
from tests.support.commands import SHORT, Command, read_metrics
from tests.support.wandb_files import wandb_history

DAPO_METRICS = """train/loss train/grad_norm train/pg_clipfrac train/train_rollout_logprob_abs_diff rollout/raw_reward
rollout/log_probs rollout/response_len/mean rollout/truncated_ratio rollout/constant_groups adapter/a_norm
adapter/b_norm perf/step_time perf/rollout_time perf/actor_train_time perf/sync_time env/distance env/is_success
train/entropy train/importance_clipfrac"""


KEYS = [*SHORT, "rollout.temperature=0.8"]


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("end to end") / "run"


@pytest.fixture(scope="module", autouse=True)
def training(run_dir):
    return Command("train", "mario-tiny", f"run_dir={run_dir}", *KEYS).finish()


def test_each_step_has_one_line_and_each_stage_ends_with_an_evaluation(run_dir):
    rows = read_metrics(run_dir)
    steps = [("sft", step) for step in range(1, 41)] + [("dapo", step) for step in range(1, 4)]
    assert [(row["stage"], row["step"]) for row in rows] == steps
    assert [index for index, row in enumerate(rows) if {"eval/reward", "eval/is_success"} <= row.keys()] == [39, 42]
    assert rows[39]["train/loss"] < rows[0]["train/loss"] / 4
    for row in rows[40:]:
        assert set(DAPO_METRICS.split()) <= row.keys()
        assert row["train/train_rollout_logprob_abs_diff"] < 1e-3
    assert len({row["adapter/b_norm"] for row in rows}) == len(rows)


def test_wandb_has_the_same_metrics(run_dir):
    (path,) = run_dir.glob("wandb/offline-run-*/*.wandb")
    for number, (logged, row) in enumerate(zip(wandb_history(path), read_metrics(run_dir), strict=True), start=1):
        own = {name: value for name, value in logged.items() if not name.startswith(("_", f"{row['stage']}/"))}
        assert {name: value for name, value in own.items() if "." not in name} == row | {"run_step": number}


def test_the_summary_goes_to_stdout_and_progress_to_stderr(training, run_dir):
    assert all(text in training.stdout for text in ("after SFT", "after DAPO", "flag rate"))
    assert "dapo step 2/3  reward" in training.stderr and "step 2/3" not in training.stdout
    with Image.open(training.stdout.splitlines()[-1].partition(": ")[2]) as replay:
        assert (replay.format, replay.size) == ("GIF", (256, 240)) and replay.n_frames > 5


def test_the_wiring_was_proved_before_the_first_step(training):
    log = training.stderr
    assert log.index("every LoRA factor gets a gradient") < log.index("the engines apply") < log.index("sft step 1/")


def test_dapos_optimizer_has_taken_only_dapos_updates(run_dir):
    state = load_file(run_dir / "checkpoints" / "dapo-000003" / "optimizer.safetensors")
    assert {value.item() for name, value in state.items() if name.endswith(".step")} == {3 * 4}


def test_the_run_folder(run_dir):
    checkpoints = sorted(path.name for path in (run_dir / "checkpoints").iterdir())
    assert checkpoints == ["dapo-000003", "sft-000030", "sft-000040"]
    newest = run_dir / "checkpoints" / "dapo-000003" / "adapter" / "adapter.safetensors"
    assert (run_dir / "adapter" / "adapter.safetensors").read_bytes() == newest.read_bytes()
    stored = load_recipe(str(run_dir / "recipe.yaml"))
    assert stored == load_recipe("mario-tiny", [f"run_dir={run_dir}", *KEYS, f"chat.date={stored.chat.date}"])


def replay_stored_episode(episode):
    """Returns the unmodified game's last info."""
    env = gymnasium.make("nibble/Mario-v0")
    env.reset(seed=episode["seed"])
    infos = [env.step(turn["action"])[4] for turn in episode["turns"]]
    assert infos[-1]["distance"] == episode["info"]["distance"]
    return assert_replays_in_the_unmodified_game(infos)


def test_the_policys_episodes_replay_in_the_unmodified_game(run_dir):
    episodes = [json.loads(line) for line in (run_dir / "episodes" / "dapo-eval.jsonl").read_text().splitlines()]
    assert len(episodes) == 4
    for episode in episodes:
        assert replay_stored_episode(episode)["x_pos_max"] >= episode["info"]["distance"] > 40


@pytest.mark.slow
def test_eval_plays_the_newest_adapter(run_dir, tmp_path):
    video = tmp_path / "best.gif"
    command = Command(
        "eval", "mario-tiny", f"run_dir={run_dir}", *KEYS[-1:], "--episodes", 4, "--json", "--video", video
    ).finish()
    last = read_metrics(run_dir)[-1]
    assert json.loads(command.stdout) == {k: v for k, v in last.items() if k.startswith(("eval/", "noise/eval"))}
    assert video.read_bytes() == (run_dir / "episodes" / "dapo.gif").read_bytes()


def test_repeating_a_finished_run_changes_nothing(training, run_dir):
    before = read_metrics(run_dir)
    again = Command("train", "mario-tiny", f"run_dir={run_dir}", *KEYS, "seed=1").finish()
    assert "seed was 0, and is now 1" in again.stderr
    assert "already finished" in again.stderr and again.stdout == training.stdout
    assert read_metrics(run_dir) == before
