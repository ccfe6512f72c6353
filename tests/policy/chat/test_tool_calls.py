"""Reading calls as models really write them, and what follows a reply that ended otherwise than it should."""

import functools
import json

import pytest

from nibble.core.turns import assistant, system_turn, tool_call, tool_result, user
from nibble.policy.chat.template import ChatTemplate, ParsedReply, TemplateRefusal
from tests.support.models.chat_bases import TEMPLATES, chat_base, function

TOOL = function("f", code="string", size="number")
TOOL["function"]["parameters"]["$defs"] = {"Zip": {"enum": ["12", "34"]}}
TOOL["function"]["parameters"]["properties"] |= {
    "zip": {"$ref": "#/$defs/Zip"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
ASKED, CALL = [user("Go.")], tool_call("f", {"code": "1"})
_TURNS = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}CALLS</s>{% endfor %}"
_PLAIN = "{{ tools | tojson if tools }}" + _TURNS + "{{ '<|turn|>assistant: ' if add_generation_prompt }}"
SOURCES = TEMPLATES | {
    # As Granite 3's: it asks for the marker, and shows only each turn's content.
    "granite": "{{ 'Call with <|tool_call|>.' if tools }}" + _PLAIN.replace("CALLS", ""),
    "novel": _PLAIN.replace("CALLS", "{% for c in m.tool_calls or [] %}((({{ c.function | tojson }}))){% endfor %}"),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def make(name):
        tokenizer = chat_base(folder := tmp_path_factory.mktemp(name), SOURCES[name])
        return tokenizer, ChatTemplate(folder).with_tools([TOOL])

    return make


def read(base, name, text, thinks=False):
    tokenizer, template = base(name)
    template = template.for_replies([], {"enable_thinking": True} if thinks else {})
    return template.read(template.opening(ASKED), tuple(tokenizer.encode(text)) + template.call_end)


def glm(**arguments):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>f{pairs}</tool_call>"


QWEN = '<tool_call>\n{"name": "f", "arguments": {"code": "1"}}\n</tool_call>'
HARMONY = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"code":"1"}'
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen2_5", f"First.\n{QWEN}\n{QWEN} Done.", ("", "First.\n\n Done.", (CALL, CALL))),
        ("glm5_2", f"First.{glm(code=1)}", ("", "First.", (CALL,))),
        ("granite", '<tool_call>[{"arguments": {"code": "1"}, "name": "f"}]', ("", "", (CALL,))),
        ("granite", f"<|tool_call|>{json.dumps([CALL['function']] * 2)}", ("", "", (CALL, CALL))),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"code": "1"}}', ("", "", (CALL,))),
        ("llama3_1", '{"name": "Bob"}', ("", '{"name": "Bob"}')),
        ("gptoss", f"<|channel|>analysis<|message|>Hm.{NEXT}{HARMONY}", ("Hm.", "", (CALL,))),
        ("gptoss", f"<|channel|>commentary<|message|>Wait.{NEXT}{HARMONY}", ("", "Wait.", (CALL,))),
        ("gptoss", f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>final<|message|>Hi", ("Hm.", "Hi")),
    ],
)
def test_calls_as_models_sample_them(base, name, text, expected):
    assert read(base, name, text) == ParsedReply(*expected)


def test_the_schema_gives_a_bare_value_its_type(base):
    given = {"code": "7", "size": "12345678901234567891", "zip": "12", "note": "null", "other": "[1]", "id": "007"}
    typed = given | {"size": 12345678901234567891, "note": None, "other": [1]}
    assert read(base, "glm5_2", glm(**given)).calls == (tool_call("f", typed),)
    text = "<tool_call>\n<function=f>\n<parameter=code>\n  x = 1\n\n</parameter>\n</function>\n</tool_call>"
    assert read(base, "qwen3_5_think", text).calls == (tool_call("f", {"code": "  x = 1\n"}),)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", QWEN + QWEN.replace("}}", "}")),
        ("qwen2_5", QWEN.removesuffix("</tool_call>")),
        ("qwen2_5", QWEN.removeprefix("<tool_call>")),
        ("qwen2_5", QWEN.replace('"1"', "NaN")),
        ("qwen2_5", QWEN.replace('"1"', '"\\ud83d"')),
        pytest.param("qwen2_5", QWEN.replace('"1"', "[" * 100 + "]" * 100), id="deep"),
        pytest.param("glm5_2", glm(other="[" * 1100 + "]" * 1100), id="deeper than Python recurses"),
        ("qwen2_5", QWEN.replace("arguments", "args")),
        ("qwen2_5", QWEN.replace('"f"', "7")),
        ("qwen2_5", "<tool_call>[[1]]</tool_call>"),
        ("glm5_2", glm(code=1, size=2).replace("</arg_value>", "", 1)),
        ("glm5_2", glm(code=1).replace("<arg_value>", "")),
        ("glm5_2", QWEN),
        ("granite", '<tool_call>[{"arguments": {"code": "1"}, "name": "f"]}'),
        ("granite", "<|tool_call|>[]"),
        ("gptoss", HARMONY.removesuffix("}")),
    ],
)
def test_a_malformed_call_is_a_mistake_and_no_call_of_the_reply_is_made(base, name, text):
    reply = read(base, name, text)
    assert (reply.calls, reply.answer) == ((), text)
    assert reply.mistake.startswith("The tool call was not made, because")


def test_a_call_in_the_thinking_is_no_call(base):
    call = glm(code=1)
    assert read(base, "glm5_2", f"{call}</think>No.", thinks=True) == ParsedReply(call, "No.")
    assert read(base, "glm5_2", "Hm, hm", thinks=True) == ParsedReply("Hm, hm", "")
    unclosed = read(base, "glm5_2", call, thinks=True)
    assert (unclosed.calls, unclosed.answer, "not closed" in unclosed.mistake) == ((), "", True)


_RESULT = "<tool_response>r</tool_response><|assistant|><think></think>"
_FROM_F = '<|start|>functions.f to=assistant<|channel|>commentary<|message|>"r"<|end|><|start|>assistant'
_IPYTHON = '<|start_header_id|>ipython<|end_header_id|>\n\n"r"<|eot_id|>'


@pytest.mark.parametrize(
    ("name", "end", "turn", "expected"),
    [
        ("glm5_2", "<|observation|>", tool_result("r"), _RESULT),
        ("glm5_2", "<|user|>", tool_result("r"), "<|observation|>" + _RESULT),
        ("glm5_2", "", tool_result("r"), "<|observation|>" + _RESULT),
        ("glm5_2", "<|observation|>", user("u"), "<|user|>u<|assistant|>"),
        ("glm5_2", "<|user|>", user("u"), "u<|assistant|>"),
        ("gptoss", "<|return|>", tool_result("r"), _FROM_F),
        ("gptoss", "", tool_result("r"), "<|call|>" + _FROM_F),
        ("gptoss", "<|call|>", user("u"), "<|start|>user<|message|>u<|end|>"),
        ("llama3_1", "<|eom_id|>", tool_result("r"), _IPYTHON),
    ],
)
def test_each_turn_is_closed_once_and_opened_once(base, name, end, turn, expected):
    tokenizer, template = base(name)
    assert template.stop_ids >= {*tokenizer.encode(end)}
    reply = tuple(tokenizer.encode("Text" + end))
    assert tokenizer.decode(template.follow_up(reply, [turn], [CALL])).startswith(expected)


def test_calls_go_into_the_content_where_the_template_shows_only_that(base):
    tokenizer, template = base("granite")
    written = assistant('<|tool_call|>[{"name": "f", "arguments": {"code": "1"}}]')
    whole = tokenizer.apply_chat_template(
        [*ASKED, written, tool_result("r")], tools=[TOOL], add_generation_prompt=True, return_dict=False
    )
    for reply in (assistant("", calls=[CALL]), written):
        assert list(template.opening([*ASKED, reply, tool_result("r")])) == whole
        prompt = template.opening(ASKED)
        ids = template.written_message(prompt, reply)
        played = prompt + ids + template.follow_up(ids, [tool_result("r")], [CALL])
        assert list(played) == whole


def test_a_tokenizers_own_response_template_and_its_template_for_tools_are_used(tmp_path):
    tokenizer = chat_base(tmp_path, SOURCES["novel"])
    with pytest.raises(TemplateRefusal, match=r"cannot read tool calls.*response_template"):
        ChatTemplate(tmp_path).with_tools([TOOL])
    field = {"open": "(((", "close": ")))", "content": "json", "repeats": True}
    tokenizer.response_template = {"start_anchor": "assistant: ", "fields": {"tool_calls": field}}
    tokenizer.chat_template = {"default": _TURNS + "<|turn|>assistant: ", "tool_use": SOURCES["novel"]}
    tokenizer.save_pretrained(tmp_path)
    template = ChatTemplate(tmp_path).with_tools([TOOL])
    prompt = template.opening(ASKED)
    assert list(prompt) == tokenizer.apply_chat_template(ASKED, [TOOL], add_generation_prompt=True, return_dict=False)
    assert template.read(prompt, template.written_message(prompt, assistant("", calls=[CALL]))).calls == (CALL,)


def test_tools_and_options_compose_in_either_order(tmp_path):
    tokenizer, on = chat_base(tmp_path, TEMPLATES["glm5_2"]), {"enable_thinking": True}
    plain, turns = ChatTemplate(tmp_path), [*system_turn("Be brief."), *ASKED]
    template = plain.with_tools([TOOL]).for_replies([], on)
    assert template is plain.for_replies([], on).with_tools([TOOL])
    whole = tokenizer.apply_chat_template(turns, [TOOL], add_generation_prompt=True, return_dict=False, **on)
    assert list(template.opening(turns)) == whole
    assert plain.with_tools([]) is plain
    reply = (*tokenizer.encode(glm(code=1)), *plain.end)
    assert plain.read(plain.opening(ASKED), reply) == ParsedReply("", glm(code=1))


def test_a_prompt_that_was_templated_without_the_tools_is_refused(base):
    tokenizer, template = base("qwen2_5")
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False)
    with pytest.raises(TemplateRefusal, match="the tools have no place"):
        template.with_tools([function("absent")]).opening([user(prompt)], may_be_templated=True)


def test_a_tool_needs_no_description_even_where_the_template_reads_one(base):
    tokenizer, template = base("gptoss")
    ids = template.with_tools([{"type": "function", "function": {"name": "ping"}}]).opening(ASKED)
    assert "type ping = () => any;" in tokenizer.decode(ids)


def test_text_that_looks_like_an_escaped_shield_stays(base):
    tokenizer, template = base("qwen2_5")
    turns = [user(r"\ud800"), assistant("", calls=[tool_call("f", {"code": r"\ud800"})]), tool_result(r"\\ud800")]
    whole = tokenizer.apply_chat_template(turns, [TOOL], add_generation_prompt=True, return_dict=False)
    assert list(template.opening(turns)) == whole
