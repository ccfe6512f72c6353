"""Replies to the map view."""

import random
import time

import pytest

from nibble.envs.mario.presses import PRESSES, read_presses, write_presses
from tests.envs.test_mario import make, play

REPLIES = {
    "run": "run",
    " RUN, Jump!\n": "run jump",
    "run jump  hop;back -> down": "run jump hop back down",
    "run x3, jump x2": "run run run jump jump",
    "runx2 jump*2 wait \N{MULTIPLICATION SIGN} 2": "run run jump jump wait wait",
    "2x run 3xjump": "run run jump jump jump",
    "run (2), then 2 jump, and left 2 times": "run run jump jump left left",
    "run: 2\njump: 1": "run run jump",
    "**Run** x2, `jump`": "run run jump",
    "1. run\n2. jump x2\n3) walk": "run jump jump walk",
    "- run\n- jump": "run jump",
    "```text\nrun x2\njump\n```": "run run jump",
    '{"presses": ["run", "jump"]}': "run jump",
    "<answer>jump x2</answer>": "jump jump",
    "<think>I could wait, or go left.\nwalk</think>jump": "jump",
    "walk\n</think>\nrun": "run",
    "A pit is 3 tiles off, so I must not wait.\n\nPresses: run x2, jump": "run run jump",
    "jump x2\n\nThat clears the pipe, and then I can run.": "jump jump",
    "Run right. Then jump.": "run jump",
    "It is too late to wait. I will jump now.": "jump",
    "run right x3": "run run run",
    "run left x2, jump left": "left left back",
    "run, jump x2 (to clear the pit and land back on the ground)": "run jump jump",
    "run x0, jump": "jump",
    "run x" + "9" * 1500: "run " * 8,
    "jump, " * 20: "jump " * 8,
    "": "",
    "fly": "",
    "The runner is leftover in the shop.": "",
    "<think>run, jump": "",
    "\ufffd\x00": "",
    None: "",
}


@pytest.mark.parametrize("reply", REPLIES, ids=lambda reply: ascii(reply)[:40])
def test_a_reply_is_read_as_it_was_meant(reply):
    assert read_presses(reply) == bytes(PRESSES[name] for name in REPLIES[reply].split())


def test_what_the_teacher_writes_is_read_back():
    rng = random.Random(0)
    for _ in range(200):
        presses = bytes(rng.choices(list(PRESSES.values()), k=rng.randint(1, 8)))
        assert read_presses(write_presses(presses)) == presses


@pytest.mark.parametrize("piece", ["1", " ", "x", "run ", "<", ":", "1 x", "\n", "run x9 "])
def test_a_long_reply_is_read_quickly(piece):
    start = time.process_time()
    assert len(read_presses(piece * 100_000 + " run")) <= 8
    assert time.process_time() - start < 0.5


def test_several_presses_play_as_they_would_one_at_a_time():
    (together,), apart = play(["run x3, jump x2"]), play(["run", "run", "run", "jump", "jump"])
    assert together[0] == apart[-1][0] and together[1] == sum(step[1] for step in apart)
    assert together[4]["buttons"] == b"".join(step[4]["buttons"] for step in apart)


def test_a_reply_without_a_press_is_counted_and_waits():
    (*invalid, info), (*waiting, expected) = play(["run", "Hello!"])[-1], play(["run", "wait"])[-1]
    assert invalid == waiting and info == expected | {"invalid_actions": 1}


def test_the_rules_come_with_the_map_and_name_every_press():
    rules = make(view="map").reset()[1]["system_prompt"]
    assert all(f"\n{name}: " in rules for name in PRESSES)
    assert "system_prompt" not in make().reset()[1]


def test_a_hop_goes_straight_up_and_a_back_jump_goes_left():
    (x, y), (back_x, back_y) = (play([reply])[0][4]["position"] for reply in ("hop x3", "back x3"))
    assert x == 40 > back_x and max(y, back_y) < 176 - 48


def test_in_water_each_jump_is_a_stroke():
    *_, (text, *_, floor), (*_, swum) = play(["wait x8", "wait x8", "hop x8"], level="2-2")
    assert "ground in water" in text and floor["position"][1] - swum["position"][1] > 64  # One stroke lifts by 2 tiles.
