"""`make accept`: the flagship's own recipe from end to end, with Granite 3.1 1B on SGLang. It downloads 2.7 GB."""

import json
import os
import signal
import time
from statistics import fmean

import gymnasium
import pytest

from nibble.rl.recipe.loading import load_recipe
from tests.support.commands import Command, read_metrics

pytestmark = [pytest.mark.accept, pytest.mark.timeout(3 * 3600)]

RECIPE = "glm-5.2-mario"
BASE = "model.base=ibm-granite/granite-3.1-1b-a400m-instruct"
SIZES = [
    *(f"trainer.{key}=1" for key in ("ranks", "tp", "ep", "etp")),
    *("trainer.token_budget=1024", "rollout.gpus=1", "rollout.sglang.concurrency=4"),
    *("sft.teacher_episodes=10", "sft.batch_size=1", "dapo.groups=1", "dapo.group_size=4", "eval.episodes=4"),
]
SFT_STEPS, DAPO_STEPS = 14, 2
STEPS = [f"sft.steps={SFT_STEPS}", f"dapo.steps={DAPO_STEPS}"]
HOUR = 3600


def test_a_pretrained_chat_model_goes_through_sft_dapo_a_resume_evaluation_and_the_report(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    run, start = tmp_path / "run", time.perf_counter()
    keys = RECIPE, BASE, *SIZES, *STEPS, f"run_dir={run}"

    first = Command("train", *keys)
    assert first.wait_until(lambda: len(read_metrics(run)) > SFT_STEPS, HOUR), first.stderr
    os.killpg(first.process.pid, signal.SIGTERM)
    first.finish(status=1, timeout=HOUR)
    second = Command("train", *keys).finish(timeout=HOUR)
    assert f"going on from {run}/checkpoints/dapo-000001" in second.stderr and "sft step" not in second.stderr

    rows = read_metrics(run)
    sft, dapo = rows[:SFT_STEPS], rows[SFT_STEPS:]
    losses, gap = [row["train/loss"] for row in sft], max(row["train/train_rollout_logprob_abs_diff"] for row in dapo)
    assert [(row["stage"], row["step"]) for row in dapo] == [("dapo", 1), ("dapo", 2)]
    assert fmean(losses[-3:]) < fmean(losses[:3]) / 2
    assert all(row["rollout/kept_groups"] == 1 and row["train/grad_norm"] > 0 for row in dapo) and gap < 0.02
    assert dapo[-1]["adapter/experts/b_norm"] != sft[-1]["adapter/experts/b_norm"] > 0

    recipe = load_recipe(RECIPE)
    env = gymnasium.make(recipe.env.id, **recipe.env.args | recipe.eval.args)
    episodes = [json.loads(line) for line in (run / "episodes" / "dapo-eval.jsonl").read_text().splitlines()]
    assert {episode["labels"]["level"] for episode in episodes} == set(recipe.eval.args["level"])
    for episode in episodes:
        env.reset(seed=episode["seed"])
        infos = [env.step(turn["action"])[4] for turn in episode["turns"]]
        assert infos[-1]["distance"] == episode["info"]["distance"] > 0
    turns = [turn for episode in episodes for turn in episode["turns"]]
    invalid = sum(episode["info"]["invalid_actions"] for episode in episodes)
    assert invalid <= len(turns) / 4

    evaluation = Command("eval", *keys, "--json").finish(timeout=HOUR)
    assert f"evaluating {run}/checkpoints/dapo-000002/adapter" in evaluation.stderr
    scores = json.loads(evaluation.stdout)
    assert scores["eval/distance"] == pytest.approx(dapo[-1]["eval/distance"], rel=0.25)

    Command("report", run, "--out", tmp_path / "report.html").finish()
    page = (tmp_path / "report.html").read_text()
    assert "Where Mario dies" in page and "data:image/gif" in page
    print(
        f"\nSFT loss {fmean(losses[:3]):.2f} to {fmean(losses[-3:]):.2f}, gap {gap:.2g}, {invalid:.0f} of {len(turns)} "
        f"replies invalid, {scores['eval/distance']:.0f} pixels, {time.perf_counter() - start:.0f} s"
    )
