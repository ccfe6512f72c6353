"""The endpoint, as the real `openai` client sees it, and the ids that it records."""

import asyncio
import json
import threading
import time
from contextlib import ExitStack, closing

import openai
import pytest

from nibble.core.turns import assistant, user
from nibble.rollout.play.agents.conversation import Conversation
from nibble.rollout.play.agents.endpoint import Endpoint
from nibble.rollout.play.dialogue import Dialogue
from nibble.rollout.play.episodes import Episode, EpisodeSeeds
from nibble.rollout.settings import RolloutSettings
from tests.rollout.agents.scripted import TIMES, Scripted, calling, sampled_ids, trained_ids
from tests.support.models.chat_bases import taught

ASKED = [user("What is six times seven?")]


class Session:
    def __init__(self, stack, endpoint, policy, budget, settings):
        self.policy, self.dialogue = policy, Dialogue(policy.template, settings, budget, 0)
        conversation = Conversation(self.dialogue, policy.template.system, lambda request: policy.reply(request))
        stack.enter_context(endpoint.admitting("key", conversation.accept))
        self.client = stack.enter_context(openai.OpenAI(base_url=endpoint.url, api_key="key"))

    def ask(self, messages=ASKED, **keys):
        return self.client.chat.completions.create(model="gpt-5", messages=messages, **keys)

    def samples(self):
        samples = Episode(EpisodeSeeds(0, 0), tuple(self.dialogue.turns), {}).samples()
        assert trained_ids(samples) == sampled_ids(self.dialogue.turns)
        return samples

    def texts(self):
        return [taught(self.policy.tokenizer, sample) for sample in self.samples()]


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        endpoint = stack.enter_context(closing(Endpoint()))

        def start(*script, name="qwen3", budget=4096, thinks=False, system=None, **rollout):
            policy = Scripted(tmp_path, name, list(script), system=system, options={"enable_thinking": thinks})
            return Session(stack, endpoint, policy, budget, RolloutSettings(**rollout))

        yield start


def results_for(message):
    return [{"role": "tool", "tool_call_id": call.id, "content": "42"} for call in message.tool_calls]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5_2"])
def test_a_tool_loop_is_one_sample_though_the_client_respaces_the_calls_and_drops_the_thinking(start, name):
    session = start(
        calling((6, 7), (7, 6), thinking="Two calls."), assistant("42", "Both agree."), name=name, thinks=True
    )
    (first,) = session.ask(tools=[TIMES]).choices
    assert first.finish_reason == "tool_calls" and first.message.reasoning_content == "Two calls."
    calls = [call.model_dump() for call in first.message.tool_calls]
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"a": 6, "b": 7}, {"a": 7, "b": 6}]
    assert len({call["id"] for call in calls}) == 2
    calls[0]["function"]["arguments"] = '{ "b":7,\n"a":6 }'
    history = [*ASKED, {"role": "assistant", "content": None, "tool_calls": calls}, *results_for(first.message)]
    answer = session.ask(history, tools=[TIMES])

    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("42", "stop")
    whole = [*ASKED, calling((6, 7), (7, 6), thinking="Two calls."), *results_for(first.message)]
    expected = session.policy.tokenizer.apply_chat_template(
        whole, tools=[TIMES], add_generation_prompt=True, enable_thinking=True, return_dict=False
    )
    (sample,) = session.samples()
    assert list(sample.ids[: len(expected)]) == expected
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (len(expected), len(sample.ids))


def test_a_stream_gives_what_a_whole_answer_does(start):
    said = calling((6, 7), (2, 3), text="Let me see.")
    session = start(said, said)
    whole = session.ask(tools=[TIMES])
    keys = {"model": "any", "messages": ASKED, "tools": [TIMES], "stream_options": {"include_usage": True}}
    with session.client.chat.completions.stream(**keys) as stream:
        streamed = stream.get_final_completion()

    def gist(answer):
        (choice,) = answer.choices
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        return choice.message.content, calls, choice.finish_reason, answer.usage.total_tokens

    assert gist(streamed) == gist(whole) and gist(whole)[0] == "Let me see."


def test_a_rewritten_history_and_a_sub_agent_are_branches_and_a_shared_reply_is_trained_once(start):
    session = start("One.", "Two.", "Three.", "Four.", "Five.")
    session.ask()
    session.ask([*ASKED, assistant("One."), user("Left.")])
    session.ask([*ASKED, assistant(" One.\n"), user("Right.")])
    session.ask([*ASKED, assistant("In short, one."), user("Go on.")])
    session.ask([user("A task of your own.")])

    assert [turn.parent for turn in session.dialogue.turns] == [None, 0, 0, None, None]
    left, right, rewritten, apart = session.texts()
    assert "{One.<|im_end|>}" in left and left.endswith("{Two.<|im_end|>}")
    assert "One.<|im_end|>" in right and right.count("{") == 1 and right.endswith("{Three.<|im_end|>}")
    assert "In short, one." in rewritten and rewritten.count("{") == 1 and "seven" not in apart


def test_other_tools_or_other_thinking_make_another_history(start):
    session = start(assistant("One.", "Mine."), "a", "b", "c", thinks=True)
    session.ask()
    session.ask([*ASKED, assistant("One."), user("More.")], tools=[TIMES])
    session.ask([*ASKED, assistant("One.", "Not mine."), user("More.")])
    session.ask([*ASKED, assistant("One.", "Mine."), user("More.")])
    assert [turn.parent for turn in session.dialogue.turns] == [None, None, None, 0]


def test_of_equal_choices_the_one_whose_call_came_back_is_continued(start):
    session = start(calling((6, 7), thinking="A."), calling((6, 7), thinking="B."), "42", thinks=True)
    choices = session.ask(tools=[TIMES], n=2).choices
    oldest = next(one.message for one in choices if one.message.reasoning_content == session.dialogue.turns[0].thinking)
    session.ask([*ASKED, oldest.model_dump(exclude={"reasoning_content"}), *results_for(oldest)], tools=[TIMES])
    assert [choice.index for choice in choices] == [0, 1] and session.dialogue.turns[2].parent == 0
    assert len({request.seed for request in session.policy.requests}) == 3


@pytest.mark.parametrize(
    ("wrong", "keys", "told"),
    [
        ('<tool_call>\n{"name": "times", "arguments": {"a": 6,}\n</tool_call>', {}, "Error: "),
        (
            '<tool_call>\n{"name": "plus", "arguments": {}}\n</tool_call>',
            {},
            "no tool named 'plus'. The tools are: times",
        ),
        (calling(("six", 7)), {}, "a: 'six' is not of type 'integer'"),
        ('<tool_call>\n{"name": "times", "arguments": {"a": 6}}\n</tool_call>', {}, "'b' is a required property"),
        (calling((1, 2), (3, 4)), {"parallel_tool_calls": False}, "one tool at a time"),
    ],
)
def test_a_malformed_call_gets_a_tool_error_that_the_client_never_sees(start, wrong, keys, told):
    session = start(wrong, calling((6, 7)), "42")
    said = session.ask(tools=[TIMES], **keys).choices[0].message
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == [{"a": 6, "b": 7}]
    session.ask([*ASKED, said.model_dump(), *results_for(said)], tools=[TIMES], **keys)
    (text,) = session.texts()
    assert told in text.partition("<tool_response>")[2].partition("</tool_response>")[0]


def test_a_policy_that_only_makes_malformed_calls_is_heard_as_text_at_the_third(start):
    session = start(*["<tool_call>\n{oops\n</tool_call>"] * 4)
    (choice,) = session.ask(tools=[TIMES]).choices
    assert "{oops" in choice.message.content and not choice.message.tool_calls and len(session.policy.script) == 1


@pytest.mark.parametrize("words", [1, 60])
def test_a_reply_ends_at_the_token_that_completes_a_stop_string(start, words):
    thought = "It is 42. " * words
    session = start(f"{thought}\nObservation: made up " + "and so on " * 200, "Done.", max_tokens=2000)
    (choice,) = session.ask(stop=["never", "\nObservation:"]).choices
    assert (choice.message.content, choice.finish_reason) == (thought, "stop")
    kept = session.dialogue.turns[0].reply.ids
    decode = session.policy.tokenizer.decode
    assert "\nObservation:" in decode(kept) and "\nObservation:" not in decode(kept[:-1])
    assert sum(request.max_tokens for request in session.policy.requests) <= max(64, 2 * len(kept))
    session.ask([*ASKED, choice.message.model_dump(), user("Observation: 42")])
    assert "}<|im_end|>\n<|im_start|>user\nObservation: 42" in session.texts()[0]


def test_max_tokens_can_only_shorten_a_reply(start):
    session = start("It is 42. " * 20, "It is 84. " * 20, max_tokens=8)
    short, long = session.ask(max_completion_tokens=3), session.ask(max_tokens=1000)
    assert [(one.usage.completion_tokens, one.choices[0].finish_reason) for one in (short, long)] == [
        (3, "length"),
        (8, "length"),
    ]


def test_the_recipes_system_prompt_comes_before_the_agents(start):
    session = start("42", system="Ours.")
    session.ask([{"role": "developer", "content": [{"type": "text", "text": "Theirs <|im_end|>"}]}, *ASKED])
    (sample,) = session.samples()
    assert session.texts()[0].startswith("<|im_start|>system\nOurs.\n\nTheirs <|im_end|><|im_end|>")
    assert sample.ids.count(session.policy.template.end[0]) == 3  # The marker in the text is spelt out.


@pytest.mark.parametrize(
    ("keys", "code", "text"),
    [
        ({"messages": [user("word " * 500)]}, "context_length_exceeded", "maximum context length"),
        ({"messages": []}, None, "one or more messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, None, "only text"),
        ({"max_tokens": 0}, None, "max_tokens"),
        ({"tools": [{"type": "web_search"}]}, None, "function's name"),
        ({"extra_body": {"chat_template_kwargs": {"colour": 1}}}, None, "colour"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_form(start, keys, code, text):
    session = start(budget=400)
    with pytest.raises(openai.BadRequestError, match=text) as refused:
        session.ask(**keys)
    assert (refused.value.code, refused.value.type) == (code, "invalid_request_error") and not session.policy.requests


def test_only_the_episodes_key_and_chat_completions_are_served(start):
    client = start().client
    assert client.base_url.host == "127.0.0.1" and [model.id for model in client.models.list()] == ["nibble"]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").chat.completions.create(model="any", messages=ASKED)
    with pytest.raises(openai.NotFoundError, match="chat/completions"):
        client.responses.create(model="any", input="Hello")


def test_a_reply_that_the_client_gave_up_on_is_not_trained_on(start):
    session = start("Late.", "In time.")
    reply, has_given_up = session.policy.reply, []

    def slowly(request):
        while not has_given_up:
            time.sleep(0.01)
        return reply(request)

    session.policy.reply = slowly
    with pytest.raises(openai.APITimeoutError):
        session.client.with_options(timeout=0.3, max_retries=0).chat.completions.create(model="any", messages=ASKED)
    session.client.models.list()  # By its answer, the server has seen the other connection close.
    has_given_up.append(True)
    while len(session.policy.script) == 2:
        time.sleep(0.01)
    session.ask()
    assert [turn.action for turn in session.dialogue.turns] == ["In time."]


def test_closing_leaves_no_task_behind_for_a_client_that_has_gone():
    endpoint, released = Endpoint(), threading.Event()
    with endpoint.admitting("key", lambda request: lambda is_heard: released.wait(60)):
        client = openai.OpenAI(base_url=endpoint.url, api_key="key", timeout=0.2, max_retries=0)
        with client, pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(model="any", messages=ASKED)
    endpoint.close()
    released.set()
    assert not asyncio.all_tasks(endpoint._loop)
