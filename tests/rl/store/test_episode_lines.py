import datetime
import json
import math
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pytest

from nibble.rl.recipe import masking
from nibble.rl.store.episode_lines import episode_line
from nibble.rl.watch.tracking import _transcript
from tests.support.reports import agent_episode, dropped, episode, groups_of, run_with


def stored(tmp_path, groups, *keys):
    folder = run_with(tmp_path / "run", *keys)
    folder.write_groups(3, groups)
    return [json.loads(line) for line in (folder.path / "episodes/dapo-000003.jsonl").read_text().splitlines()]


def pair(best, worst=0, size=50_000):
    """A group of a little over `2 * size` bytes."""
    return [episode("x" * size, reward=reward) for reward in (best, worst)]


def test_a_small_step_is_stored_whole_with_what_was_trained_on(tmp_path):
    lines = stored(tmp_path, groups_of(pair(1, 1), [*pair(2), dropped("it hung")]))
    assert [(line["group"], line["reward"], line["trained"]) for line in lines] == [
        *((0, 1, False), (0, 1, False), (1, 2, True), (1, 0, True), (1, None, False))
    ]
    assert all(line["in_sample"] for line in lines) and lines[-1]["failure"] == "it hung"


@pytest.mark.parametrize(
    ("megabytes", "sample", "others"),
    [(0, [0], [5]), (0.35, [0, 1], [5]), (0.45, [0, 1], [4, 5]), (0.55, [0, 1, 2], [4, 5]), ("null", range(7), [])],
)
def test_a_large_step_keeps_whole_groups_the_first_drawn_and_the_best_paid(tmp_path, megabytes, sample, others):
    """Group 4 is paid as well as 5, but is constant, and teaches nothing."""
    groups = groups_of(pair(1), pair(2), pair(1), pair(3), pair(9, 9), pair(9), pair(1))
    lines = stored(tmp_path, groups, f"dapo.stored_mb={megabytes}")
    assert [line["group"] for line in lines if line["in_sample"]] == sorted([*sample] * 2)
    assert [line["group"] for line in lines if not line["in_sample"]] == sorted(others * 2)


def test_the_sample_does_not_favour_short_groups(tmp_path):
    lines = stored(tmp_path, groups_of(pair(5), pair(1), pair(1, size=1)), "dapo.stored_mb=0.15")
    assert {line["group"] for line in lines} == {0}


def test_a_line_has_the_task_the_calls_and_the_branches():
    line = episode_line(agent_episode())
    assert line["task"] == {"answer": "391", "tags": [1, "391"]} and line["info"]["reward/math"] == 0.5
    first, _, wrong, _ = turns = line["turns"]
    assert [(turn["parent"], turn["tokens"], turn["cut"]) for turn in turns] == [
        *((None, 12, False), (None, 3, False), (0, 4, False), (0, 5, True))
    ]
    assert first["calls"] == [
        {"type": "function", "function": {"name": "multiply", "arguments": {"a": 17, "b": "391"}}}
    ]
    assert (first["thinking"], wrong["mistake"]) == ("Maybe 391.", "not JSON: 391")
    assert wrong["messages"] == [{"role": "tool", "content": "391", "name": "multiply"}]


def test_a_task_is_stored_as_strict_json_of_bounded_size():
    odd = {"day": datetime.date(2024, 2, 29), "price": Decimal("1.10"), "raw": b"ab", "gap": math.nan}
    odd |= {"grid": np.eye(2, dtype=int), "by_pair": {(1, 2): np.float32(0.5)}}
    huge = {"text": f"head{'x' * 10**6}tail", "cases": list(range(10**4))}
    task = json.loads(json.dumps(episode_line(episode("a", task=odd | huge))["task"], allow_nan=False))
    text, cases = task.pop("text"), task.pop("cases")
    assert task == {"day": "2024-02-29", "price": "1.10", "raw": "b'ab'", "gap": "nan"} | {
        "grid": [[1, 0], [0, 1]],
        "by_pair": {"(1, 2)": 0.5},
    }
    assert text == f"head{'x' * 4996}\n[990,008 characters left out]\n{'x' * 4996}tail"
    assert cases.startswith("[0, 1, 2") and cases.endswith("9999]") and len(cases) < 10_100


def test_a_secret_is_hidden_in_every_field_and_never_cut_in_half(monkeypatch):
    monkeypatch.setattr(masking, "_stand_ins", {})
    masking.remember(secret := "sk-hunter2-0123456789")
    played = agent_episode(secret)
    played = replace(played, task=played.task | {secret: secret.encode(), "long": "x" * 4990 + secret + "x" * 9000})
    for text in (json.dumps(episode_line(played)), _transcript(played)):
        assert "sk-hunt" not in text and "<masked>" in text


def test_wandbs_transcript_has_thinking_calls_results_and_branches():
    assert _transcript(agent_episode()).splitlines() == [
        *("[system] Use the tools.", "[user] 17 * 23?", "[thinking] Maybe 391."),
        *('[call multiply] {"a": 17, "b": "391"}', "[a new prompt]"),
        *("[user] Be strict.", "[assistant, as given] I will.", "[user] Is it 391?", "[assistant] It is."),
        *("[goes on from turn 1]", "[result of multiply] 391", "[assistant] <tool_call>{"),
        *("[malformed call] not JSON: 391", "[goes on from turn 1]", "[result of multiply] shortened"),
        "[assistant] It is 39",
    ]
