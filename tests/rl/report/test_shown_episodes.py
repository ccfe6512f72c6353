"""Which episodes reach the page."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from nibble.core.errors import InputError
from nibble.rl.report.browser import choice
from nibble.rl.report.env_charts import periods_of
from nibble.rl.report.stored_run import read_runs
from tests.support.reports import episode, groups_of, mario, page_of, run_with


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """In each of 1,000 steps, the rewards are 0 to 7."""
    folder = run_with(tmp_path_factory.mktemp("long") / "run", dapo=[{}] * 1000)
    for step in range(1, 1001):
        folder.write_groups(step, groups_of([episode(f"{step}.{n} {'x' * 200}", reward=n) for n in range(8)]))
    return folder


def test_a_long_run_keeps_each_steps_best_within_the_pages_size(long_run, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "MAX_BYTES", 1_500_000)
    page = page_of(tmp_path, long_run)
    sources, episodes = page.data["sources"], page.data["episodes"]
    assert {sources[one["source"]]["step"] for one in episodes if one["reward"] == 7} == set(range(1, 1001))
    assert {one["reward"] for one in episodes} == set(range(8)) and len(page.source) < 1_550_000
    assert f"This page holds {len(episodes):,} of the 8,000 episodes" in page.sections["Episodes"]
    assert "--steps" in page.sections["Episodes"]


def test_files_that_are_too_many_to_read_are_spread_over_the_run(long_run, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "MAX_READ_BYTES", 200_000)
    page = page_of(tmp_path, long_run)
    steps = sorted(source["step"] for source in page.data["sources"])
    assert (steps[0], steps[-1]) == (1, 1000) and max(b - a for a, b in pairwise(steps)) <= 32
    assert f"Only {len(steps)} of the run's 1,000 files" in page.sections["Episodes"] and len(steps) < 60


def test_the_steps_that_are_asked_for_are_whole(long_run, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "MAX_BYTES", 20_000)
    page = page_of(tmp_path, long_run, steps=choice.read_steps("400-402"))
    assert sorted(source["step"] for source in page.data["sources"]) == [400, 401, 402]
    assert len(page.data["episodes"]) == 24 and "This page holds" not in page.source
    assert "DAPO steps 400 to 402" in page.sections["Episodes"]
    with pytest.raises(InputError, match="no episodes are stored for steps 2000 to 2000"):
        page_of(tmp_path, long_run, steps=choice.read_steps("2000"))


@pytest.mark.parametrize("text", ["", "last", "5-", "-5", "9-3", "1-2-3"])
def test_steps_that_are_no_range_are_refused(text):
    with pytest.raises(InputError, match="such as 400-420"):
        choice.read_steps(text)


def test_an_episode_is_shortened_only_where_room_is_short(tmp_path, monkeypatch):
    folder = run_with(tmp_path / "run", dapo=[{}])
    long = episode(*(f"turn {number}." for number in range(300)), observation=f"head{'x' * 4000}tail")
    folder.write_episodes("dapo-000001", [long])
    page = page_of(tmp_path, folder)
    assert len(page.data["episodes"][0]["turns"]) == 300 and long.turns[0].observation in page.data["texts"]
    monkeypatch.setattr(choice, "MAX_BYTES", 100_000)
    page = page_of(tmp_path, folder)
    assert [turn[0] for turn in page.data["episodes"][0]["turns"]] == [*range(20), *range(280, 300)]
    assert f"head{'x' * 1496}\n[1,008 characters left out]\n{'x' * 1496}tail" in page.data["texts"]
    assert "episodes over 40 turns lose their middle" in page.sections["Episodes"]


def test_an_environments_charts_leave_out_groups_that_were_stored_for_their_reward(tmp_path):
    folder = run_with(tmp_path / "run", "dapo.stored_mb=0", dapo=[{}])
    won = replace(mario("1-1", "flag", 3161), assigned=9.0)
    folder.write_groups(1, groups_of([mario("1-1", "dead", 300)], [mario("1-1", "dead", 400)], [won]))
    (period,) = periods_of(read_runs([folder.path])[0], 0)
    assert [outcome.info["distance"] for outcome in period.outcomes] == [300]
    assert len(page_of(tmp_path, folder).data["episodes"]) == 2


@pytest.mark.parametrize("damage", [{"parent": 0}, {"calls": [{}]}, {"messages": ["hello"]}])
def test_a_damaged_turn_is_named(tmp_path, damage):
    folder = run_with(tmp_path / "run", dapo=[{}])
    line = {"seed": 1, "reward": 1, "info": {}, "turns": [{"observation": "", "action": "", "reward": 1} | damage]}
    (folder.path / "episodes/dapo-000001.jsonl").write_text(json.dumps(line) + "\n")
    with pytest.raises(InputError, match="has a line that is no episode"):
        page_of(tmp_path, folder)
