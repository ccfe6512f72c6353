"""Reward functions in nibble's, TRL's and verl's forms, their weighted sum, and the built-in ones."""

import pickle
import sys
from contextlib import closing
from pathlib import Path
from textwrap import dedent

import pytest

from nibble.core.errors import InputError
from nibble.core.jsonl import BadRow
from nibble.core.transcripts import Score, Transcript
from nibble.core.turns import assistant, tool_call, tool_result, user
from nibble.core.user.callers import InProcess
from nibble.core.user.failures import Failure, guarded
from nibble.envs.prompts.rewards import Rewards, TrainerState, located
from nibble.rollout.play.episodes import EpisodeSeeds
from nibble.rollout.play.runner import EpisodeRunner
from nibble.rollout.play.workers.pool import WorkerPool
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.rollout.agents.scripted import Scripted

ROW = {"prompt": "1+1?", "answer": "2"}
CHAT_ROW = {"prompt": [user("1+1?")], "solution": "$2$"}
VERL_ROW = {"prompt": [user("?")], "data_source": "sums", "reward_model": {"ground_truth": "2"}, "extra_info": {"n": 3}}


class Guarded(InProcess):
    def call(self, call, deadline=None):
        return guarded(call)


def said(*replies):
    return [Transcript([user("1+1?")], [assistant(reply)]) for reply in replies]


def scores(code, transcripts, row=ROW, spec="mine.py:f", caller=None, **more):
    Path("mine.py").write_text(dedent(code))
    (rewards := Rewards(spec)).check_row(row)
    return pickle.loads(pickle.dumps(rewards)).score(row, transcripts, caller or InProcess(), **more)


def values(results):
    return [one.kind if isinstance(one, Failure) else one.reward for one in results]


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    "code",
    [
        "def f(reply, answer): return reply == answer",
        "def f(completions, answer, **kwargs): return [one == gold for one, gold in zip(completions, answer)]",
        "def f(**kwargs): return [one == '2' for one in kwargs['completions']]",
        "def f(data_source, solution_str, ground_truth, extra_info=None): return solution_str == ground_truth",
        "def f(solution_str, ground_truth, method='strict'): return {'score': solution_str == ground_truth}",
        "def f(data_sources, solution_strs, ground_truths, extra_infos): return map(str.__eq__, solution_strs, '22')",
    ],
)
def test_every_form_gives_the_same_rewards(code, prefix):
    assert scores(prefix + code, said("3", "2")) == [Score(0), Score(1)]


@pytest.mark.parametrize("call", ["asyncio.run(inner(reply))", "inner(reply)"])
def test_a_plain_wrapper_may_run_an_async_function_or_hand_it_on(call):
    code = f"""
    import asyncio, functools
    async def inner(reply): return len(reply)
    f = functools.wraps(inner)(lambda reply: {call})
    """
    assert values(scores(code, said("abc"))) == [3]


def test_a_function_can_name_more_of_the_episode_and_a_column_of_that_name_wins():
    code = """
    def f(reply, thinking, messages, tokens, truncated, **fields):
        return {"reward": tokens, "seen": repr([reply, thinking, len(messages), truncated, sorted(fields)])}
    """
    turns = [assistant("", calls=[tool_call("add", {})]), tool_result("2"), assistant("two", "hm")]
    episode = [Transcript([user("1+1?")], turns, (5, 6, 7), is_cut=True)]
    assert scores(code, episode) == [Score(3, {"seen": "['two', 'hm', 4, True, ['answer', 'prompt']]"})]
    assert values(scores(code, episode, ROW | {"tokens": 50})) == [50]


def test_trls_own_functions_give_what_they_give_on_the_sampled_text():
    from trl import rewards as trl

    sampled = ["<think>hm</think>\\boxed{2}", "<think>\n\\boxed{2}", "\\boxed{3}", "<think></think>\\boxed{2}"]
    parsed = [assistant("\\boxed{2}", "hm"), assistant("", "\\boxed{2}"), *map(assistant, ["\\boxed{3}", "\\boxed{2}"])]
    ids = [(1,) * count for count in (2, 10, 8, 3)]
    episodes = [
        Transcript([user("?")], [turn], own, decoded=text) for turn, own, text in zip(parsed, ids, sampled, strict=True)
    ]
    names = ["think_format_reward", "accuracy_reward", "reasoning_accuracy_reward"]
    code = "from trl.rewards import get_soft_overlong_punishment\nlong = get_soft_overlong_punishment(10, 4)"
    results = scores(code, episodes, CHAT_ROW, [*(f"trl.rewards:{name}" for name in names), "mine.py:long"])
    given = dict(completions=[[assistant(text)] for text in sampled], solution=["$2$"] * 4, completion_ids=ids)
    for name, function in [
        *((name, getattr(trl, name)) for name in names),
        ("long", trl.get_soft_overlong_punishment(10, 4)),
    ]:
        assert [one.info[f"reward/{name}"] for one in results] == function(**given)
    assert values(results) == [3, 0, -0.5, 3]
    assert results[2].info["reward/accuracy_reward/answer_parsed"] == "[3, '3']"


def test_in_a_played_group_verls_form_gets_the_sampled_text_and_exact_only_the_answer(tmp_path):
    Path("rows.jsonl").write_text('{"prompt": "1+1?", "answer": "2"}')
    Path("played.py").write_text("def f(solution_str): return {'score': 0, 'text': solution_str}")
    sampled = ["<think>hm </think>2", "<think>\n\n</think>\n\n3", "<think>2"]
    policy = Scripted(tmp_path, script=list(sampled), options={"enable_thinking": True})
    env = EnvSettings(id="nibble/Prompts-v0", args={"data": "rows.jsonl", "reward": ["played.py:f", "exact"]})
    with closing(EpisodeRunner(env, policy.template, RolloutSettings(), None)) as runner:
        episodes = runner.play([EpisodeSeeds(0, number) for number in range(3)], policy)
    assert [episode.labels["reward/f/text"] for episode in episodes] == sampled
    assert [episode.reward for episode in episodes] == [1, 0, 0]


def test_trls_form_gets_tool_turns_apart_and_can_log_and_read_the_step():
    code = """
    def f(prompts, completions, trainer_state, log_metric, **kwargs):
        log_metric("turns", len(completions[0])), log_metric("turns", len(prompts[0]))
        return [trainer_state.global_step + (one[-1]["content"] == "two") for one in completions]
    """
    turns = [assistant("", calls=[tool_call("add", {})]), tool_result("2"), assistant("two", "hm")]
    episodes = [Transcript([user("?")], own, has_tools=True) for own in (turns, turns[-1:])]
    assert scores(code, episodes, CHAT_ROW, state=TrainerState(7, 9)) == [Score(8, {"turns": 2})] * 2
    with pytest.raises(InputError, match=r"reads trainer_state\.global_step"):
        scores(code, episodes, CHAT_ROW)


def test_verls_form_reads_its_own_layout_and_the_thinking():
    code = """
    def f(data_source, solution_str, ground_truth, extra_info, scale):
        return {"score": scale * extra_info["n"], "seen": f"{data_source} {ground_truth} {solution_str}"}
    """
    episode = [Transcript([user("?")], [assistant("2", "hm")], decoded="<think>hm</think>2")]
    spec = [{"function": "mine.py:f", "args": {"scale": 2}}]
    assert scores(code, episode, VERL_ROW, spec) == [Score(6, {"seen": "sums 2 <think>hm</think>2"})]


def test_the_reward_is_the_weighted_sum_and_each_function_has_its_own_numbers():
    code = """
    def reward(reply): return {"reward": 3, "short": 10}
    def short(completions, **kwargs): return [None if one == "2" else -len(one) for one in completions]
    """
    spec = [
        {"function": "mine.py:reward", "weight": 0.5},
        "mine.py:short",
        {"function": "exact", "name": "right", "weight": 2},
    ]
    right, wrong = scores(code, said("2", "four"), spec=spec)
    shared = {"reward/reward": 3, "reward/reward/short": 10}
    assert right == Score(3.5, shared | {"reward/right": 1, "reward/right/is_success": True, "is_success": True})
    assert (wrong.reward, wrong.info["reward/short"], wrong.info["is_success"]) == (-2.5, -4, False)


def test_a_reply_that_no_function_scores_does_not_profit():
    code = "def f(completions, **kwargs): return [None if one == '?' else int(one) for one in completions]"
    assert values(scores(code, said("1", "?", "2"))) == [1, 0, 2]
    assert values(scores(code, said("-1", "?", "-2"))) == [-1, -2, -2]


@pytest.mark.parametrize(
    ("result", "replies", "expected"),
    [
        ("[n - min(numbers) for n in numbers]", "5x7y", [0, "raised", 2, "raised"]),
        ("[n / max(numbers) for n in numbers]", "0x42", [0, "raised", 1, 0.5]),
        ("[n / (max(numbers) - min(numbers)) for n in numbers]", "x2y46", ["raised", 0.5, "raised", 1, 1.5]),
        ("numbers", "xy", ["raised"] * 2),
        ("numbers if next(calls) else 1 / 0", "12", [1, 2]),
    ],
)
def test_replies_on_which_a_group_function_fails_neither_spoil_nor_level_the_rest(result, replies, expected):
    code = f"""
    calls = iter(range(100))
    def f(completions, **kwargs):
        numbers = [int(one) for one in completions]
        return {result}
    """
    assert values(scores(code, said(*replies), caller=Guarded())) == expected


def test_in_workers_all_calls_overlap_a_crash_costs_one_reply_and_the_actor_imports_nothing():
    code = """
    import asyncio, os
    meeting = asyncio.Barrier(4)
    async def judge(reply):
        await meeting.wait()
        return 10
    def relative(completions, **kwargs):
        if "crash" in completions:
            os._exit(1)
        return [len(completions)] * len(completions)
    """
    Path("in_workers.py").write_text(dedent(code))
    rewards = Rewards(["in_workers.py:judge", "in_workers.py:relative", "math"])
    with closing(WorkerPool(rewards.load, 60, 4)) as pool:
        assert rewards.scores_groups(pool) and not Rewards("in_workers.py:judge").scores_groups(pool)
        assert values(rewards.score(ROW, said("2", "crash", "3", "4/2"), pool)) == [14, "raised", 13, 14]
    assert "nibble_user_in_workers" not in sys.modules


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ([], "empty list"),
        ("maths", "math or exact"),
        ([{"function": "math", "wieght": 1}], "has the key 'wieght'"),
        ([{"function": "math", "weight": "1"}], "write a finite number"),
        ([{"function": "math", "weight": 0}], "weight of 0"),
        (["math", "math"], "two reward functions are named math"),
        ([{"function": "mine.py:one", "args": {"scale": 1}}], "has no parameter scale"),
        ("mine.py:needs", r"mine.py, line 2\) cannot be called .*'solution'.*\['prompt'\]"),
        ("mine.py:verl", "'ground_truth'"),
        ("mine.py:one", "returned 1 for 1 completions"),
        ("exact", "set env.args.answer"),
    ],
)
def test_a_bad_reward_is_refused(spec, cause):
    code = """\
    def one(completions): return 1
    def needs(completions, solution, **kwargs): ...
    def verl(solution_str, ground_truth): ...
    """
    with pytest.raises((InputError, BadRow), match=cause):
        scores(code, said("2"), {"prompt": "?"}, spec)


def test_files_are_located_and_functions_of_one_name_are_told_apart_by_their_files():
    spec = located(["a.py:f", {"function": "b.py:f", "weight": 2}, "math"], lambda file: f"./{file}")
    assert spec == ["./a.py:f", {"function": "./b.py:f", "weight": 2}, "math"]
    Path("a.py").write_text("def f(reply): return 1"), Path("b.py").write_text("def f(reply): return 2")
    assert scores("", said(""), spec=spec[:2]) == [Score(5, {"reward/a.f": 1, "reward/b.f": 2})]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "It is 2*617.\n#### 1,234",
            ["1234", "So $1,234.", "**1234**", "\\boxed{1{,}234}", "1 234"],
            ["617", "234", ""],
        ),
        (
            18,
            ["To answer, take 16.\n#### 18", "<answer>18</answer>", "9 and 9 make 18", "\\boxed{18} so \\boxed{18}"],
            ["-18"],
        ),
        (
            18,
            [],
            ["17 or 18", "It is 16, 17, 18", "17\n19\n18", "\\boxed{17} no, \\boxed{18}", "#### 17\n#### 18", "17 1 0"],
        ),
        (1e-5, ["0.00001"], ["0", "1", "-5"]),
        ("\\frac{\\pi}{2}", ["\\pi/2", "It is $0.5\\pi$."], ["2", "\\boxed{\\pi}"]),
        ("Hence $\\boxed{(x+1)^2}$, as 1 shows.", ["\\boxed{x^2+2x+1}"], ["1", "\\boxed{x^2+1}"]),
        ("$1, 2$", ["\\boxed{2} and \\boxed{1}"], ["\\boxed{2}"]),
    ],
)
def test_math_takes_one_answer_in_any_notation(gold, right, wrong):
    for row in ({"answer": gold}, {"reward_model": {"ground_truth": gold}}):
        results = scores("", said(*right, *wrong), row, "math")
        assert results == [Score(1, {"is_success": True})] * len(right) + [Score(0, {"is_success": False})] * len(wrong)


@pytest.mark.parametrize("gold", ["", None, float("nan"), True, [1], "see the solution above", "\\frac{1", "x\n#### "])
def test_math_refuses_a_gold_answer_that_cannot_be_read(gold):
    with pytest.raises(BadRow, match="answer"):
        Rewards("math").check_row({"answer": gold})


def test_exact_compares_text_from_the_named_column():
    exact = Rewards("exact", answer="code")
    assert values(exact.score({"code": "007", "answer": "7"}, said(" 007\n", "7"), InProcess())) == [1, 0]
    assert values(exact.score({"code": ["a", 7]}, said("7", "a", "A"), InProcess())) == [1, 1, 0]
