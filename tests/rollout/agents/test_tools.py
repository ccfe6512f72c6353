"""Tools of `nibble/Prompts-v0`, and of a Gymnasium environment."""

import asyncio
import functools
import json
from contextlib import closing
from typing import Literal

import gymnasium
import pytest
from transformers.utils import get_json_schema

from nibble.core.turns import assistant, tool_call, user
from nibble.core.user.callers import InProcess
from nibble.core.user.tools import schema_of
from nibble.envs.prompts.tools import Tools
from nibble.policy.chat.conversations import samples_of
from nibble.rl.commands.demonstrations import _conversations
from nibble.rl.commands.marked_episode import marked
from nibble.rl.data.sft_rows import parse_row
from nibble.rollout.play.calls import mistake_in
from nibble.rollout.play.episodes import EpisodeSeeds
from nibble.rollout.play.runner import EpisodeRunner
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.rollout.agents.scripted import Scripted, calling

HERE = "tests.rollout.agents.test_tools"
MALFORMED = "<tool_call>\n{oops\n</tool_call>"


def times(a: int, b: int) -> int:
    """Multiply.

    Args:
        a: One number.
        b: The other.
    """
    return a * b


async def divide(a, b):
    return a / b


running = functools.wraps(divide)(lambda a, b: asyncio.run(divide(a, b)))
handing_on = functools.wraps(divide)(lambda a, b: divide(a, b))


def reward(reply, answer, messages, tokens, truncated):
    roles = "".join(message["role"][0] for message in messages)
    return {"reward": reply == answer, "roles": roles, "tokens": tokens, "cut": truncated}


class Shop(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        self.has_called = False
        return [{"role": "system", "content": "Be brief."}, user("Six sevens?")], {"tools": [times]}

    def step(self, action):
        if calls := action.get("tool_calls"):
            self.has_called = True
            return str(times(**calls[0]["function"]["arguments"])), 0.25, False, False, {}
        return "", float(action["content"] == "42"), True, False, {}

    def teacher(self):
        return "42" if self.has_called else {"tool_calls": [{"name": "times", "arguments": '{"a": 6, "b": 7}'}]}


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, **args):
        super().__init__(gymnasium.make("nibble/Prompts-v0", **args))

    def reward(self, reward):
        return 10 * reward - 1


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    (data := folder / "tasks.jsonl").write_text(json.dumps({"prompt": "Six sevens?", "answer": "42"}) + "\n")
    args = {"data": str(data), "reward": f"{HERE}:reward", "tools": [f"{HERE}:times", f"{HERE}:divide"], "max_turns": 3}
    policy, env = Scripted(folder), EnvSettings(id="nibble/Prompts-v0", args=args)
    with closing(EpisodeRunner(env, policy.template, RolloutSettings(), 4096)) as runner:

        def play(*script):
            policy.script = list(script)
            (episode,) = runner.play([EpisodeSeeds(0, 0)], policy)
            return episode

        play.tokenizer = policy.tokenizer
        yield play


def test_tools_run_until_the_model_answers_and_the_ids_are_the_templates(play):
    episode = play(calling((6, 7), (2, 3)), "42")
    assert (episode.reward, episode.stop_reason, episode.labels["roles"]) == (1, "terminated", "uatta")
    assert episode.info["tokens"] == sum(len(turn.reply.ids) for turn in episode.turns) and not episode.info["cut"]
    assert episode.task == {"prompt": "Six sevens?", "answer": "42"}
    (sample,) = episode.samples()
    shown = marked([sample], play.tokenizer.decode)
    first = play.tokenizer.apply_chat_template(
        [user("Six sevens?")],
        [times, episode.tools[1]],
        add_generation_prompt=True,
        enable_thinking=False,
        tokenize=False,
    )
    assert f"\n{first}⟦<tool_call>" in shown and shown.endswith("⟦42<|im_end|>⟧")
    assert "⟧\n<|im_start|>user\n<tool_response>\n42\n</tool_response>\n<tool_response>\n6\n</tool_response>" in shown


def test_the_model_is_told_when_a_tool_raises_and_when_its_call_is_malformed(play, caplog):
    episode = play(assistant("", calls=[tool_call("divide", {"a": 1, "b": 0})]), MALFORMED, "42")
    told = [turn.messages[0]["content"] for turn in episode.turns[1:]]
    assert told[0] == "Error: ZeroDivisionError: division by zero" and told[1].startswith("Error: ")
    assert episode.reward == 1 and episode.failure is None and episode.branches == 1
    assert episode.info["tool_errors"] == 1 and "the tool divide raised" in caplog.text
    assert play(calling((6, 7)), "42").info["tool_errors"] == 0


@pytest.mark.parametrize("said", [calling((6, 7)), MALFORMED])
def test_the_limit_counts_every_reply_and_the_reward_hears_of_it(play, said):
    episode = play(calling((6, 7)), *[said] * 5)
    assert (len(episode.turns), episode.stop_reason, episode.reward, episode.info["cut"]) == (3, "truncated", 0, True)


def test_an_environment_gives_messages_and_tools_and_its_teacher_is_recorded_with_them(tmp_path):
    (tmp_path / "shop.py").write_text(f"from {HERE} import Shop\n")
    policy, env = Scripted(tmp_path, system="Ours."), EnvSettings(id=f"{tmp_path}/shop.py:Shop")
    policy.script = [MALFORMED, calling((6, 7)), "42"]
    with closing(EpisodeRunner(env, policy.template, RolloutSettings(), 4096)) as runner:
        (episode,), (shown,) = runner.play([EpisodeSeeds(0, 0)], policy), runner.demonstrate([EpisodeSeeds(0, 0)])
    assert [turn.reward for turn in episode.turns] == [0, 0.25, 1] and shown.reward == 1.25
    text = policy.tokenizer.decode(episode.samples()[0].ids)
    assert text.startswith("<|im_start|>system\nOurs.\n\nBe brief.") and "<tool_response>\n42\n</tool_response>" in text
    (messages,) = _conversations(shown, 0)
    row = json.loads(json.dumps({"messages": messages, "tools": shown.tools, "keep_history": True}))
    (read,), (played,) = samples_of(parse_row(row, 10_000), policy.template), shown.samples()
    assert (read.ids, read.targets) == (played.ids, played.targets)


def test_a_users_wrapper_around_a_file_of_prompts_decides_the_reward(tmp_path):
    (data := tmp_path / "tasks.jsonl").write_text('{"prompt": "Six sevens?", "answer": "42"}\n')
    (tmp_path / "scaled.py").write_text(f"from {HERE} import Scaled\n")
    args = {"data": str(data), "reward": f"{HERE}:reward", "tools": [f"{HERE}:times"], "max_turns": 2}
    policy, env = Scripted(tmp_path), EnvSettings(id=f"{tmp_path}/scaled.py:Scaled", args=args)
    policy.script = [calling((6, 7)), "42", calling((6, 7)), calling((6, 7))]
    with closing(EpisodeRunner(env, policy.template, RolloutSettings(), 4096)) as runner:
        (right,), (cut,) = (runner.play([EpisodeSeeds(0, 0)], policy) for _ in range(2))
    assert [turn.reward for turn in right.turns] == [-1, 9] and right.labels["roles"] == "uata"
    assert (cut.reward, cut.stop_reason, cut.info["cut"]) == (-2, "truncated", True)


@pytest.mark.parametrize("name", ["running", "handing_on"])
def test_a_plain_wrapper_may_run_an_async_tool_or_hand_it_on(name):
    result, _ = Tools((f"{HERE}:{name}",), "").answer(tool_call(name, {"a": 1, "b": 2}), InProcess())
    assert result["content"] == "0.5"


def test_a_function_needs_no_docstring_to_be_a_tool():
    def search(query: str, order: Literal["new", "old"] = "new", limit: int | None = None):
        """Find pages."""

    assert schema_of(times) == get_json_schema(times)
    assert (schema := schema_of(search))["function"]["description"] == "Find pages."
    tried = [
        {"query": "007"},
        {"query": "a", "limit": None},
        {},
        {"query": "a", "order": "best"},
        {"query": "a", "x": 1},
    ]
    assert [not mistake_in([tool_call("search", one)], [schema]) for one in tried] == [True, True, False, False, False]


@pytest.mark.parametrize(
    "own", [{"type": "int"}, {"$ref": "http://127.0.0.1:9/schema"}, {"type": "string", "nullable": True}]
)
def test_a_schemas_own_oddities_are_no_mistake_of_the_model(own):
    tool = {"function": {"name": "f", "parameters": {"type": "object", "properties": {"x": own}}}}
    assert mistake_in([tool_call("f", {"x": None})], [tool]) == ""


def test_a_number_too_large_to_check_is_a_mistake():
    tool = {"function": {"name": "f", "parameters": {"properties": {"x": {"type": "number", "multipleOf": 0.5}}}}}
    assert "too large" in mistake_in([tool_call("f", {"x": 10**400})], [tool])


def shortest(completions, trainer_state, **columns):
    """In TRL's form. Alone, every completion would be the shortest."""
    return [trainer_state.global_step + (len(text) == min(map(len, completions))) for text in completions]


def test_a_reward_in_trls_form_sees_its_whole_group_and_the_step(tmp_path):
    (data := tmp_path / "tasks.jsonl").write_text('{"prompt": "One"}\n{"prompt": "Two"}\n')
    env = EnvSettings(id="nibble/Prompts-v0", args={"data": str(data), "reward": f"{HERE}:shortest"})
    policy = Scripted(tmp_path, script=["aa", "a", "aaa", "aaaa"])
    seeds = [EpisodeSeeds(number // 2, number, progress=(10, 20)) for number in range(4)]
    with closing(EpisodeRunner(env, policy.template, RolloutSettings(), 4096)) as runner:
        assert runner.traits.scores_groups
        assert [episode.reward for episode in runner.play(seeds, policy)] == [10, 11, 11, 10]
