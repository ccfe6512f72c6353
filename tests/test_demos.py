"""`nibble demos`: its file must teach what recording the teacher in the run would."""

import json
from collections import Counter

import pytest

from rl.demonstrations import teacher_episodes
from rl.sft_data import read_sft_data
from rollout.dialogue import Dialogue
from rollout.playground import Playground
from rollout.settings import EnvSettings, RolloutSettings
from tests.builders import nibble_command, tiny_glm
from tests.toy_envs import env_id


def demos(out, *arguments, status=0):
    return nibble_command("demos", "mario-tiny", "--out", out, *arguments, status=status)


def lessons(samples):
    """Each token that carries a loss, with all that comes before it."""
    return Counter(sample.ids[: at + 1] for sample in samples for at in sample.targets)


@pytest.mark.parametrize(("history", "rows"), [(0, 12), (1, 8), (5, 4), ("all", 4)])
def test_the_file_teaches_what_the_episodes_do(tmp_path, history, rows):
    out, keys = tmp_path / "demos.jsonl", [f"env.id={env_id('Ruled')}", f"rollout.history={history}"]
    assert demos(out, "--episodes", 4, "rollout.max_tokens=4", *keys).stdout == f"{out}\n"
    settings = RolloutSettings(history=history, max_tokens=4)
    playground = Playground(EnvSettings(id=env_id("Ruled")), Dialogue(tiny_glm()), settings, None)
    played = [sample for episode in teacher_episodes(playground.demonstrate, 4, 0) for sample in episode.samples()]
    read = read_sft_data(out, tiny_glm(), 100).training
    assert len(read) == rows and lessons(read) == lessons(played) and lessons(read).total() == 4 * 3 * 2


def test_marios_teacher_is_recorded_as_messages(tmp_path):
    demos(out := tmp_path / "demos.jsonl", "sft.teacher_episodes=1")
    rows = [json.loads(line)["messages"] for line in out.read_text().splitlines()]
    assert rows[0][0]["content"].startswith("speed:0 ") and {row[1]["content"] for row in rows} == {"run", "jump"}


def test_nothing_is_overwritten_or_left_half_written(tmp_path):
    (out := tmp_path / "demos.jsonl").write_text("mine")
    assert "name a new file" in demos(out, status=2).stderr
    assert "episodes were dropped" in demos(tmp_path / "new", f"env.id={env_id('Broken')}", status=1).stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"demos.jsonl": "mine"}
