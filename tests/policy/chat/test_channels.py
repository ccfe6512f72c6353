"""gpt-oss's channels, on its real template."""

import datetime
from types import SimpleNamespace

import pytest

from nibble.core.turns import assistant, tool_call, tool_result, user
from nibble.policy.chat.conversations import Conversation, samples_of
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.chat.template import ChatTemplate, ParsedReply
from nibble.rollout.engines.interface import Reply
from nibble.rollout.play.dialogue import Dialogue, Terms
from nibble.rollout.settings import RolloutSettings
from tests.support.models.chat_bases import TEMPLATES, chat_base, function, read_rows

TOOLS, CALL = [function("add", a="integer")], tool_call("add", {"a": 1})
NEXT = "<|end|><|start|>assistant"
THINK, SAY, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
CALLING = ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}'
DAY = datetime.date(2001, 2, 3)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tokenizer = chat_base(folder := tmp_path_factory.mktemp("gptoss"), TEMPLATES["gptoss"])
    tokenizer.chat_template = tokenizer.chat_template.replace('strftime_now("%Y-%m-%d")', f'"{DAY}"')

    def ids(text):
        return tuple(tokenizer.encode(text))

    def templated(turns, asks=True, **more):
        return ids(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=asks, **more))

    template = ChatTemplate(folder, ChatSettings(date=DAY))
    return SimpleNamespace(folder=folder, template=template, ids=ids, templated=templated)


def test_a_reply_stops_at_return_or_call_and_not_at_end(base):
    assert base.template.stop_ids == {*base.ids("<|return|><|call|></s>")}


@pytest.mark.parametrize("tools", [(), TOOLS])
@pytest.mark.parametrize(
    ("text", "thinking", "answer"),
    [
        (f"{THINK}A{NEXT}{THINK}B{NEXT}{FINAL}42", "A\n\nB", "42"),
        (f"{SAY}Wait.{NEXT}{FINAL}42", "Wait.", "42"),
        (f"{THINK}A{NEXT}<|channel|>final <|constrain|>json<|message|>42<|end|>", "A", "42"),
        (f"{FINAL}42{NEXT}{THINK}Or 43", "Or 43", "42"),
        (f"{THINK}A{NEXT}<|channel|>fin", "A", ""),
        (f"{SAY}42", "42", ""),
    ],
)
def test_only_the_final_channel_is_the_answer(base, tools, text, thinking, answer):
    reply = base.ids(text + "<|return|>")
    assert base.template.with_tools(tools).read(base.ids("Q"), reply) == ParsedReply(thinking, answer)


def test_a_call_is_no_answer_where_there_are_no_tools(base):
    assert base.template.read(base.ids("Q"), base.ids(f"{CALLING}<|call|>")).answer == ""


def test_a_client_may_give_back_a_call_with_both_thinking_and_words(base):
    template, turns = base.template.with_tools(TOOLS), [user("Q"), assistant("Wait.", "Hm", [CALL]), tool_result("2")]
    joined = [turns[0], assistant("", "Hm\n\nWait.", [CALL]), turns[2]]
    assert template.opening(turns) == base.templated(joined, tools=TOOLS)


def test_each_prompt_of_an_episode_is_the_templates(base):
    steps = [
        (user("Q1"), f"{THINK}A{NEXT}{CALLING}<|call|>", assistant("", "A", [CALL])),
        (tool_result("2"), f"{THINK}B{NEXT}{FINAL}Two<|return|>", assistant("Two", "B")),
        (user("Q2"), f"{THINK}Cut of", assistant("", "Cut of")),
        (user("Q3"), f"{FINAL}Three<|return|>", assistant("Three")),
    ]
    dialogue, terms, turns = Dialogue(base.template, RolloutSettings(), None, 0), Terms(TOOLS), []
    for at, (message, text, said) in enumerate(steps):
        question = dialogue.extend(at - 1, [message], terms) if at else dialogue.open([message], terms)
        assert question.request.prompt == base.templated([*turns, message], tools=TOOLS)
        ids = base.ids(text)
        dialogue.record(question, Reply(ids, (0.0,) * len(ids), truncated=not text.endswith("|>")))
        turns += [message, said]
    assert [turn.parent for turn in dialogue.turns] == [None, 0, None, None]
    assert [turn.action for turn in dialogue.turns] == ["", "Two", "", "Three"]
    window = dialogue.after_latest(1, "", [user("Q4")], terms)
    assert window.request.prompt == base.templated([*turns[-2:], user("Q4")], tools=TOOLS)


@pytest.mark.parametrize("keep_history", [False, True])
def test_each_answer_of_a_row_ends_a_sample(base, keep_history):
    turns = [user("Q1"), assistant("One", "A"), user("Q2"), assistant("Two", "B")]
    samples = samples_of(Conversation(turns, keep_history=keep_history), base.template)
    for sample, count in zip(samples, (2, 4), strict=True):
        assert sample.ids == base.templated(turns[:count], asks=False)
        assert sample.targets == tuple(range(len(base.templated(turns[: count - 1])), len(sample.ids)))


@pytest.mark.parametrize("key", ["thinking", "reasoning_content"])
def test_a_row_may_name_its_thinking_either_way_and_set_the_effort(base, key):
    row = {"messages": [user("Q"), assistant("42") | {key: "Hm"}], "chat_template_kwargs": {"reasoning_effort": "low"}}
    (sample,) = read_rows(base.folder, row, chat=ChatSettings(date=DAY)).training
    prompt = base.templated([user("Q")], reasoning_effort="low")
    assert sample.ids == prompt + base.ids(f"{THINK}Hm{NEXT}{FINAL}42<|return|>")


def test_midnight_changes_no_prompt(base, monkeypatch):
    template = ChatTemplate(base.folder)
    before = template.opening([user("Q")])
    later = SimpleNamespace(now=lambda: datetime.datetime(2999, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", later)
    assert template.opening([user("Q")]) == before
