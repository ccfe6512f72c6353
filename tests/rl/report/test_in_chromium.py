"""The episode browser, used as a person uses it."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from nibble.rl.report.browser import choice
from nibble.rl.report.page import write_report
from tests.support.reports import HOSTILE, agent_episode, dropped, episode, groups_of, run_with

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[2] / "support/released/1f5d826/run"
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
]


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium")
    assert program, "there is no chromium on PATH: run `make chromium`"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def visit(chromium, tmp_path):
    """Opens the report of some runs. A script's error, a refusal, a dialog or a request fails the test."""
    page, faults, file = chromium.new_page(offline=True), [], tmp_path / "report.html"
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))

    def opened(*run_dirs):
        write_report(run_dirs, file)
        page.goto(file.as_uri())
        return page

    yield opened
    page.close()
    assert not faults


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Step N has rewards N and N + 0.5, up to 30. Step 31 has an agent, a failure and an evaluation."""
    folder = run_with(tmp_path_factory.mktemp("browsed") / "run", dapo=[{}] * 30 + [{"eval/reward": 0.0}])
    for step in range(1, 31):
        pair = [
            episode(f"said {step}{end}", reward=step + n / 2, info={"reward/math": -step}) for n, end in enumerate("ab")
        ]
        folder.write_groups(step, groups_of(pair))
    folder.write_groups(31, groups_of([agent_episode(), episode("a guess", reward=0), dropped("it hung")]))
    held_out = episode("held out", reward=-2, stop_reason="truncated")
    folder.write_episodes("dapo-eval", [replace(held_out, seeds=replace(held_out.seeds, eval_set="hard"))])
    return folder.path


def expect_replies(page, *replies):
    expect(page.locator("#rows samp")).to_have_text(list(replies))


def test_episodes_are_filtered_by_step_and_reward_and_sorted(visit, run):
    page = visit(run)
    page.get_by_label("First step").fill("9")
    page.get_by_label("Last step").fill("11")
    expect_replies(page, "said 11b", "said 11a", "said 10b", "said 10a", "said 9b", "said 9a")
    page.get_by_label("Lowest reward", exact=True).fill("9.5")
    page.get_by_label("Highest reward", exact=True).fill("10.5")
    page.get_by_label("Order").select_option("lowest reward")
    expect_replies(page, "said 9b", "said 10a", "said 10b")
    expect(page.get_by_role("status")).to_have_text("3 of 64 episodes")

    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_role("status")).to_contain_text("64 of 64")
    page.get_by_label("Highest reward", exact=True).fill("0")  # A dropped episode has no reward, which is not 0.
    expect_replies(page, "a guess", "held out")
    page.get_by_label("Part of the reward").select_option("math")
    page.get_by_label("Lowest reward", exact=True).fill("-2")
    page.get_by_label("Order").select_option("highest reward")
    expect_replies(page, "said 1a", "said 1b", "said 2a", "said 2b")


def test_episodes_are_filtered_by_kind_outcome_and_text(visit, run):
    page = visit(run)
    for kind in ("evaluation", "evaluation: hard"):
        page.get_by_label("Played in").select_option(kind)
        expect_replies(page, "held out")
        page.get_by_label("Played in").select_option("all")
        expect(page.get_by_role("status")).to_contain_text("64 of 64")
    for outcome, reply in {"cut": "It is 39", "failed": "it hung", "stop: truncated": "held out"}.items():
        page.get_by_label("Outcome").select_option(outcome)
        expect_replies(page, reply)
    page.get_by_label("Outcome").select_option("any")
    page.get_by_label("Text to find").fill("17 * 23?")
    expect_replies(page, "It is 39")
    expect(page.locator("mark")).to_have_text(["17 * 23?"])
    page.get_by_label("Where to find it").select_option("written by the model")
    expect(page.locator("#episode")).to_contain_text("No episode")
    page.get_by_label("Text to find").fill("MAYBE")
    expect_replies(page, "It is 39")


def test_the_list_has_pages_and_follows_the_mouse_and_the_keys(visit, run):
    page = visit(run)
    page.get_by_label("Order").select_option("oldest first")
    page.locator("#rows tr", has_text="said 25a").click()
    expect(page.locator("#episode h3")).to_contain_text("Reward 25, in training at DAPO step 25")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#episode .reply samp")).to_have_text("said 26b")
    expect(page.get_by_role("status")).to_contain_text("Showing 51 to 64")
    expect(page.locator("#rows samp").last).to_have_text("it hung")
    page.get_by_role("button", name="Previous").click()
    expect(page.locator("#rows tr")).to_have_count(50)
    page.get_by_text("Parts of the reward").click()
    page.locator(".siblings").get_by_role("button", name="1", exact=True).click()
    expect(page.locator("#episode .reply samp")).to_have_text("said 1a")
    expect(page.locator("#episode details table")).to_be_hidden()  # It stays folded.


def test_an_agents_episode_shows_its_task_calls_branches_and_the_parts_of_its_reward(visit, run):
    shown = visit(run).locator("#episode")
    expect(shown.locator("tr")).to_have_text(["math0.5", "format0.25", "answer391", 'tags[1, "391"]', "is_success0"])
    expect(shown.get_by_text("Use the tools.")).to_have_count(1)
    expect(shown).to_contain_text("episodes/dapo-000031.jsonl, line 1 of 3")
    expect(shown.locator(".fork")).to_have_text(["a new prompt", "goes on from turn 1", "goes on from turn 1"])
    expect(shown.locator(".mistake samp")).to_have_text("not JSON: 391")
    shown.get_by_label("Branch").select_option("branch 3, which ends at turn 4")
    expect(shown.locator(".block small")).to_have_text(
        ["user", "thinking", "call multiply", "result of multiply", "assistant"]
    )
    expect(shown.locator(".block samp")).to_have_text(
        ["17 * 23?", "Maybe 391.", '{"a": 17, "b": "391"}', "shortened", "It is 39"]
    )
    expect(shown.locator(".turns h4").last).to_have_text("Turn 4 5 tokens · reward 0.75 cut at the token limit")


def test_stored_text_is_never_markup(visit, tmp_path):
    text = f"</script>{HOSTILE}"
    folder = run_with(tmp_path / "run", dapo=[{}])
    fields = {"system": text, "stop_reason": text, "labels": {text: text}, "info": {f"reward/{text}": 1}}
    folder.write_groups(1, groups_of([replace(agent_episode(text), **fields), dropped(text)]))
    page = visit(folder.path)
    page.get_by_label("Text to find").fill("<img src=x")
    expect(page.locator("#rows tr")).to_have_count(2)
    expect(page.locator(".result samp").first).to_have_text(text)
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)


def test_a_released_run_is_browsed_beside_a_new_one_on_a_phone(visit, run):
    page = visit(run, RELEASED)
    page.set_viewport_size({"width": 380, "height": 700})
    page.locator("[name=run]").select_option("1f5d826/run")
    page.get_by_label("Last step").fill("1")
    page.get_by_label("Played in").select_option("training")
    expect_replies(page, "<unused418>", "jump", "y:9", "=")
    assert page.locator("html").evaluate("html => html.scrollWidth") <= 380


def test_what_a_long_episode_lacks_is_said(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "MAX_BYTES", 10_000)
    folder = run_with(tmp_path / "run", dapo=[{}])
    folder.write_groups(1, groups_of([episode(*map(str, range(300)))]))
    page = visit(folder.path)
    expect(page.locator(".skipped")).to_have_text("turns 21 to 280 are left out")
    expect(page.locator(".reply samp")).to_have_text([*map(str, [*range(20), *range(280, 300)])])
