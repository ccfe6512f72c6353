"""`nibble demos`: its file must teach what recording the teacher in the run would."""

import json
import shutil
from collections import Counter

import pytest

from nibble.policy.chat.template import ChatTemplate
from nibble.rl.commands.demonstrations import teacher_episodes
from nibble.rl.data.sft_data import read_sft_data
from nibble.rollout.play.runner import EpisodeRunner
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.support.builders import nibble_command, tiny_glm
from tests.support.models.chat_bases import TEMPLATES
from tests.support.toy_envs import env_id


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
    runner = EpisodeRunner(EnvSettings(id=env_id("Ruled")), ChatTemplate(tiny_glm()), settings, None)
    played = [sample for episode in teacher_episodes(runner.demonstrate, 4, 0) for sample in episode.samples()]
    read = read_sft_data(out, tiny_glm(), 100).training
    assert len(read) == rows and lessons(read) == lessons(played) and lessons(read).total() == 4 * 3 * 2


def test_the_file_keeps_earlier_replies_as_the_episodes_do_where_the_template_would_rewrite_them(tmp_path):
    base = shutil.copytree(tiny_glm(), tmp_path / "base")
    (base / "chat_template.jinja").write_text(TEMPLATES["qwen3"])
    keys = [f"model.base={base}", f"env.id={env_id('Ruled')}", "rollout.history=all", "rollout.max_tokens=4"]
    demos(out := tmp_path / "demos.jsonl", "--episodes", 2, *keys)
    settings = RolloutSettings(history="all", max_tokens=4)
    runner = EpisodeRunner(EnvSettings(id=env_id("Ruled")), ChatTemplate(base), settings, None)
    played = [sample for episode in teacher_episodes(runner.demonstrate, 2, 0) for sample in episode.samples()]
    read = read_sft_data(out, base, 1000).training
    assert len(read) == 2 and lessons(read) == lessons(played)


def test_marios_teacher_is_recorded_as_messages(tmp_path):
    demos(out := tmp_path / "demos.jsonl", "sft.teacher_episodes=1")
    rows = [json.loads(line)["messages"] for line in out.read_text().splitlines()]
    assert rows[0][0]["content"].startswith("speed:0 ") and {row[1]["content"] for row in rows} == {"run", "jump"}


def test_nothing_is_overwritten_or_left_half_written(tmp_path):
    (out := tmp_path / "demos.jsonl").write_text("mine")
    assert "name a new file" in demos(out, status=2).stderr
    assert "episodes failed" in demos(tmp_path / "new", f"env.id={env_id('Broken')}", status=1).stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"demos.jsonl": "mine"}
