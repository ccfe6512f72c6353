"""`make accept`: `mario-map` learns its levels, for three seeds, in time."""

import json
import time

import gymnasium
import pytest

from nibble.rl.recipe.loading import load_recipe
from tests.support.commands import Command, read_metrics

pytestmark = [pytest.mark.accept, pytest.mark.timeout(2 * 3600)]

LIMIT_SECONDS = 3600


def assert_has_learnt(run):
    sft, dapo = (row for row in read_metrics(run) if "eval/is_success" in row)
    before, after = sft["eval/trained/is_success"], dapo["eval/trained/is_success"]
    print(
        f"\n{run.name}: flags {before:.0%} after SFT and {after:.0%} after DAPO. "
        f"Unseen: {dapo['eval/distance']:.0f} pixels, {dapo['eval/is_success']:.0%} flags"
    )
    assert after >= 0.5 and after - before >= 0.2

    recipe = load_recipe("mario-map")
    env = gymnasium.make(recipe.env.id, **recipe.env.args | recipe.eval.sets["trained"])
    episodes = [json.loads(line) for line in (run / "episodes" / "dapo-eval.jsonl").read_text().splitlines()]
    won = next(one for one in episodes if one.get("set") == "trained" and one["info"]["is_success"])
    env.reset(seed=won["seed"])
    assert [env.step(turn["action"])[4] for turn in won["turns"]][-1]["ending"] == "flag"


@pytest.mark.parametrize("seed", range(3))
def test_dapo_takes_the_clone_to_most_flags_of_its_levels(tmp_path, seed):
    start = time.perf_counter()
    Command("train", "mario-map", f"run_dir={tmp_path}", f"seed={seed}").finish(timeout=1.5 * LIMIT_SECONDS)
    assert time.perf_counter() - start <= LIMIT_SECONDS
    assert_has_learnt(tmp_path)
