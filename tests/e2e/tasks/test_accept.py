"""`make accept`: the demo learns, for three seeds and with overlap, in time."""

import json
import time

import pytest

from tests.e2e.test_end_to_end import replay_stored_episode
from tests.support.commands import Command, read_metrics

pytestmark = [pytest.mark.accept, pytest.mark.timeout(3600)]

LIMIT_SECONDS = 12 * 60


@pytest.mark.parametrize(("seed", "overlap"), [(0, False), (1, False), (2, False), (0, True)])
def test_dapo_takes_a_poor_clone_to_the_flag(tmp_path, seed, overlap):
    start = time.perf_counter()
    Command("train", "mario-tiny", f"run_dir={tmp_path}", f"seed={seed}", f"rollout.overlap={overlap}").finish(
        timeout=3000
    )
    seconds = time.perf_counter() - start

    sft, dapo = (row for row in read_metrics(tmp_path) if "eval/is_success" in row)
    print(
        f"\nseed {seed}, {overlap=}: flags {sft['eval/is_success']:.0%} after SFT, {dapo['eval/is_success']:.0%} after "
        f"{dapo['step']} DAPO steps, in {seconds:.0f} s"
    )
    episodes = [json.loads(line) for line in (tmp_path / "episodes" / "dapo-eval.jsonl").read_text().splitlines()]
    assert len(episodes) == 64
    assert sft["eval/is_success"] < 0.3 and dapo["eval/is_success"] >= 0.8
    assert seconds <= LIMIT_SECONDS
    assert replay_stored_episode(max(episodes, key=lambda episode: episode["reward"]))["flag_get"]
