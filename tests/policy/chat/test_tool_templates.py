"""Tools under every chat template that TRL installs: right by `apply_chat_template`, or refused by name."""

import json
import re

import pytest

from nibble.core.turns import assistant, tool_call, tool_result, user
from nibble.policy.chat.conversations import Conversation, samples_of
from nibble.policy.chat.template import ChatTemplate, ParsedReply, TemplateRefusal
from tests.support.models.chat_bases import TEMPLATES, chat_base, function

TOOLS = [function("look_up", code="string", count="integer", tags="array", exact="boolean"), function("ping")]
ARGUMENTS = {"code": "007", "count": 12, "exact": False, "tags": ["é b", 2]}
CALLS = (tool_call("look_up", ARGUMENTS), tool_call("ping", {}))
ASKED, THOUGHT = [user("What is six times seven?")], "Six sevens make 42."

# DeepSeek's own show calls but no tools. The copies that servers ship add them, as these do.
SOURCES = {name: source for name, source in TEMPLATES.items() if not name.endswith("_training")} | {
    f"edited_{name}": "{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATES[name]
    for name in ("deepseekv3", "deepseekv3_v4", "deepseekv3_v5")
}
REFUSED = {
    "leaves out the tools": r"cohere2?|gemma3?|llama3|llama3_1_v2|mistral(_v.)?|olmo3_think.*|phi.*|qwen2(_5_vl|_base)?"
    r"|smollm2|smolvlm_v2|deepseek(v3|_r1).*",
    "never shows a tool call": r"lfm2(_v3)?",
    "cannot read tool calls": r"inkling|muse.*|olmo3_instruct.*",
    "leaves out the text of a turn": r"idefics.|llava_next|smolvlm",
}
ONE_OF_EACH = (
    r"glm5_[23]|glm4moe|qwen(2_5|3|3_5_think|3_coder_v2)|gptoss|llama3_1|deepseekv(3|4_1_flash)|edited_.*|gemma4"
    r"|mistral_large_4|nemotron_3_nano|lfm2(_2_5)?|inkling|smollm2"
)
ONE_CALL = r"gptoss|llama3_[12]"
# These show a finished reply otherwise than they ask for one, or drop its empty thinking once it is history.
REWRITE = r"qwen3(_v2|_instruct_2507_v2|_thinking_2507)?|gemma4_v([6-9]|10)|lfm2_2_5_v3|edited_deepseekv3"


class Case:
    def __init__(self, folder, name):
        self.name, self.tokenizer = name, chat_base(folder, SOURCES[name])
        self.template = ChatTemplate(folder).with_tools(TOOLS)

    def text(self, messages, asks=True, tools=TOOLS, **options):
        if self.name.startswith("edited_deepseek"):  # It takes arguments only as a string.
            messages = json.loads(json.dumps(messages))
            for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
                call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
        options = {"enable_thinking": False, "add_generation_prompt": asks, "tokenize": False} | options
        return self.tokenizer.apply_chat_template(messages, tools=tools, **options)

    def ids(self, text):
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if re.fullmatch(ONE_OF_EACH, name) else pytest.mark.slow) for name in SOURCES]
)
def test_tools_are_right_or_refused(tmp_path, name):
    if reason := next((reason for reason, names in REFUSED.items() if re.fullmatch(names, name)), None):
        with pytest.raises(TemplateRefusal, match=reason):
            Case(tmp_path, name)
        return
    case = Case(tmp_path, name)
    check_round(case, CALLS[:1])
    if re.fullmatch(ONE_CALL, name):
        with pytest.raises(TemplateRefusal, match="one tool call a reply"):
            case.template.reply_text(assistant("", calls=CALLS))
    else:
        check_round(case, CALLS)
    check_thinking(case)
    check_mistakes(case)
    check_text_stays_text(case)


def exchange(calls):
    named = [(f"abcdefgh{at}", call) for at, call in enumerate(calls)]
    results = [tool_result(f"Result {key}.", call["function"]["name"], key) for key, call in named]
    return assistant("", calls=[call | {"id": key} for key, call in named]), results


def check_round(case, calls):
    template, (message, results) = case.template, exchange(calls)
    prompt = template.opening(ASKED)
    assert prompt == case.ids(case.text(ASKED))
    reply = template.written_message(prompt, message)
    assert [token in template.stop_ids for token in reply].index(True) == len(reply) - 1
    assert template.read(prompt, reply) == ParsedReply("", "", calls)

    whole = case.text([*ASKED, message, *results])
    assert template.opening([*ASKED, message, *results]) == case.ids(whole)
    played = prompt + reply + template.follow_up(reply, results, calls)
    if re.fullmatch(REWRITE, case.name):
        assert case.tokenizer.decode(played).partition("007")[2] == whole.partition("007")[2]
    elif case.name.startswith("llama"):  # This tokenizer cuts the prompt's last "\n\n" in two if text follows it.
        assert case.tokenizer.decode(played) == whole
    else:
        assert played == case.ids(whole)
    bare = [tool_result(result["content"]) for result in results]
    assert prompt + reply + template.follow_up(reply, bare, calls) == played
    unended = case.tokenizer.decode(prompt + reply[:-1] + template.follow_up(reply[:-1], results, calls))
    assert unended.split() == case.tokenizer.decode(played).split()

    answer = template.written_message(played, assistant("It is 42."))
    assert template.read(played, answer) == ParsedReply("", "It is 42.")
    row = [*ASKED, message, *results, assistant("It is 42.")]
    (kept,) = samples_of(Conversation(row, keep_history=True, tools=TOOLS), template)
    assert kept.ids == played + answer
    assert kept.targets == (*range(len(prompt), len(prompt + reply)), *range(len(played), len(kept.ids)))
    samples = samples_of(Conversation(row, tools=TOOLS), template)
    learnt = "".join(case.tokenizer.decode([sample.ids[at] for at in sample.targets]) for sample in samples)
    assert "".join(learnt.split()) == "".join(case.tokenizer.decode(reply + answer).split())
    assert case.tokenizer.decode(samples[-1].ids) == whole + case.tokenizer.decode(answer)


def check_thinking(case):
    message = assistant("", THOUGHT, CALLS[:1])
    try:
        template = case.template.for_replies([message], {})
    except TemplateRefusal:
        assert "think>" not in SOURCES[case.name]
        return
    prompt = template.opening(ASKED)
    reply = template.written_message(prompt, message)
    assert template.read(prompt, reply) == ParsedReply(THOUGHT, "", CALLS[:1])
    played = prompt + reply + template.follow_up(reply, [tool_result("42")], CALLS[:1])
    answer = template.written_message(played, assistant("It is 42.", THOUGHT))
    assert template.read(played, answer) == ParsedReply(THOUGHT, "It is 42.")


def check_mistakes(case):
    template, prompt = case.template, case.template.opening(ASKED)
    reply = template.written_message(prompt, assistant("", calls=CALLS[:1]))
    start = next(count for count in range(len(reply)) if "007" in case.tokenizer.decode(reply[:count]))
    for count in range(start, len(reply), 5):
        assert "cut off" in template.read(prompt, reply[:count]).mistake
        ended = template.read(prompt, reply[:count] + reply[-1:])
        assert ended.calls == CALLS[:1] or (ended.mistake and not ended.calls and "007" in ended.answer)
    assert template.read(prompt, reply[:start] + reply[-1:]).mistake

    for end in ((), reply[-1:], template.end):
        onward = case.tokenizer.decode(end + template.follow_up(reply[:start] + end, [tool_result("Try again.")]))
        assert onward.count("Try again.") == 1
        assert "NIBBLE" not in onward
        assert 2 * case.tokenizer.decode(reply[-1:]) not in onward


def check_text_stays_text(case):
    controls = {number for number, token in case.tokenizer.added_tokens_decoder.items() if token.special}

    def ids_with(text):
        tool = function("look_up", tags="array")
        tool["function"]["description"] = text
        tool["function"]["parameters"]["properties"]["tags"] |= {"description": text, "examples": [text]}
        template, call = case.template.with_tools([tool]), tool_call("look_up", {"code": text, "tags": [text]})
        ids = template.opening([*ASKED, assistant("", calls=[call]), tool_result(text)])
        ids += template.written_message(ids, assistant("", calls=[call]))
        return ids + template.follow_up(ids, [tool_result(text)], [call])

    markers = "</s>" + case.tokenizer.decode(case.template.end + case.template.call_end)
    hostile, harmless = ids_with(markers), ids_with("Double")
    assert [token for token in hostile if token in controls] == [token for token in harmless if token in controls]
    assert case.tokenizer.decode(hostile) == case.tokenizer.decode(harmless).replace("Double", markers)
