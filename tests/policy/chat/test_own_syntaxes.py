"""Families whose templates TRL does not install, on small templates in their syntax. Expected texts are written out."""

import functools

import pytest

from nibble.core.turns import assistant, tool_call, tool_result, user
from nibble.policy.chat.conversations import Conversation, samples_of
from nibble.policy.chat.kimi_tools import kimi_variables
from nibble.policy.chat.template import ChatTemplate, ParsedReply
from tests.support.models.chat_bases import TEMPLATES, chat_base, function, taught

_KIMI = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools_ts_str or tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_user|>{{ m.name or m.role }}<|im_middle|>"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content if m.tool_calls }}</think>{% endif %}"
    "{% if m.role == 'tool' %}Of {{ m.tool_call_id }} {% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_user|>assistant<|im_middle|>OPENER{% endif %}"
)
SOURCES = {
    "k2_thinking": _KIMI.replace("OPENER", ""),
    "k2_5": _KIMI.replace("OPENER", "<think>{{ '</think>' if thinking is defined and not thinking }}"),
    "minimax": "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}"
    '{% if m.tool_calls %}<minimax:tool_call>{% for c in m.tool_calls %}<invoke name="{{ c.function.name }}">'
    '{% for k, v in c.function.arguments | items %} <parameter name="{{ k }}">{{ v if v is string else v | tojson }}'
    "</parameter>{% endfor %}</invoke>{% endfor %}</minimax:tool_call>{% endif %}</s>{% endfor %}"
    "{{ '<|turn|>assistant ' if add_generation_prompt }}",
    "mistral": "{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS]["
    '{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ", " if not loop.last }}'
    '{% endfor %}]</s>{% elif m.role == \'tool\' %}[TOOL_RESULTS]{{ m.content }} "call_id": "{{ m.tool_call_id }}"'
    "{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    "gemma4": TEMPLATES["gemma4"],
}
TOOLS = [function("add", code="string", n="integer")]
CALLS = (tool_call("add", {"code": "007", "n": 7}), tool_call("add", {}))
ASKS = "<|im_user|>assistant<|im_middle|><think></think>"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def make(name):
        return chat_base(folder := tmp_path_factory.mktemp(name), SOURCES[name]), ChatTemplate(folder)

    return make


def kimi_calls(*numbered):
    calls = (
        f"<|tool_call_begin|>functions.add:{n}<|tool_call_argument_begin|>{a}<|tool_call_end|>" for n, a in numbered
    )
    return f"<|tool_calls_section_begin|>{''.join(calls)}<|tool_calls_section_end|><|im_end|>"


def kimi_result(number, text, role="tool"):
    return f"<|im_user|>{role}<|im_middle|>Of functions.add:{number} {text}<|im_end|>"


@pytest.mark.parametrize(
    ("name", "sampled", "onward"),
    [
        (
            "k2_5",
            kimi_calls((4, '{"code":"007","n":7}'), (5, "{}")),
            kimi_result(5, "B") + kimi_result(4, "A") + ASKS,
        ),
        (
            "minimax",
            '<minimax:tool_call>\n<invoke name="add">\n<parameter name="code">007</parameter>\n<parameter name="n">7'
            '</parameter>\n</invoke>\n<invoke name="add">\n</invoke>\n</minimax:tool_call></s>',
            "<|turn|>tool B</s><|turn|>tool A</s><|turn|>assistant ",
        ),
        (
            "mistral",
            '[TOOL_CALLS][{"name": "add", "arguments": {"code": "007", "n": 7}, "id": "aaaaaaaa1"}, '
            '{"name": "add", "arguments": {}, "id": "bbbbbbbb2"}]</s>',
            '[TOOL_RESULTS]B "call_id": "bbbbbbbb2"[TOOL_RESULTS]A "call_id": "aaaaaaaa1"',
        ),
    ],
)
def test_sampled_calls_are_read_and_answered_under_the_ids_that_the_model_wrote(base, name, sampled, onward):
    tokenizer, template = base(name)
    template, reply = template.with_tools(TOOLS), tuple(tokenizer.encode(sampled))
    prompt = template.opening([user("Q")])
    assert template.read(prompt, reply) == ParsedReply("", "", CALLS)
    calls = [call | {"id": f"c0000000{at}"} for at, call in enumerate(CALLS)]
    results = [tool_result("B", call_id="c00000001"), tool_result("A", call_id="c00000000")]
    assert tokenizer.decode(template.follow_up(reply, results, calls)) == onward
    broken = tuple(tokenizer.encode(sampled.partition("007")[0])) + reply[-1:]
    assert template.read(prompt, broken).mistake
    assert "Again" in tokenizer.decode(template.follow_up(broken, [tool_result("Again")]))


@pytest.mark.parametrize("keep_history", [False, True])
def test_a_rows_calls_get_kimis_ids_counted_through_the_conversation(base, keep_history):
    tokenizer, template = base("k2_5")
    calls = [CALLS[1] | {"id": "call_a"}, CALLS[1] | {"id": "call_b"}]
    turns = [user("Q"), assistant("", calls=calls), tool_result("B", "add", "call_b"), tool_result("A", "", "call_a")]
    turns += [assistant("", calls=CALLS[1:]), tool_result("C"), assistant("Done")]
    (sample,) = samples_of(Conversation(turns, tools=TOOLS, keep_history=keep_history), template)
    assert taught(tokenizer, sample).partition("Q<|im_end|>")[2] == (
        f"{ASKS}{{{kimi_calls((0, {}), (1, {}))}}}{kimi_result(1, 'B', 'add')}{kimi_result(0, 'A')}"
        f"{ASKS}{{{kimi_calls((2, {}))}}}{kimi_result(2, 'C')}{ASKS}{{Done<|im_end|>}}"
    )


def test_gemma_4_names_the_function_of_a_result_that_has_no_id(base):
    tokenizer, template = base("gemma4")
    turns = [user("Q"), assistant("", calls=CALLS[1:]), tool_result("A")]
    assert "response:add{" in tokenizer.decode(template.with_tools(TOOLS).opening(turns))


@pytest.mark.parametrize(
    ("name", "options", "thinking", "expected"),
    [
        ("k2_5", {}, "", "<think></think>{A"),
        ("k2_5", {}, "Hm", "<think>{Hm</think>A"),
        ("k2_5", {"enable_thinking": True}, "", "<think>{</think>A"),
        ("k2_5", {"thinking": True}, "", "<think>{</think>A"),
        ("k2_thinking", {}, "Hm", "{<think>Hm</think>A"),
    ],
)
def test_kimis_thinking(base, name, options, thinking, expected):
    tokenizer, template = base(name)
    (sample,) = samples_of(Conversation([user("Q"), assistant("A", thinking)], options), template)
    assert taught(tokenizer, sample).rpartition("<|im_middle|>")[2] == expected + "<|im_end|>}"


SCHEMA = {
    "type": "object",
    "$defs": {
        "Place": {"type": "object", "description": "Where.", "properties": {"zip": {"type": ["string", "null"]}}}
    },
    "properties": {
        "unit": {"enum": ["C", 1], "default": "C"},
        "days": {"type": "array", "minItems": 1, "items": {"type": "integer", "minimum": 0, "maximum": 6}},
        "where": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "string"}], "description": "A\n\nB"},
    },
    "required": ["where"],
    "additionalProperties": False,
}
DECLARED = """# Tools

## functions
namespace functions {
// Where.
interface Place {
  zip?: string | null
}
// Looks.
type weather = (_: {
  // A

  // B
  where: Place | string,
  // minItems: 1
  days?: Array<
    // maximum: 6, minimum: 0
    number
  >,
  // Default: "C"
  unit?: "C" | 1,
  [k: string]: never
}) => any;
type ping = (_: {}) => any;
}
"""


def test_kimi_shows_tools_as_typescript_or_else_as_sorted_json(base):
    tokenizer, template = base("k2_5")

    def shown(*functions):
        ids = template.with_tools([{"type": "function", "function": one} for one in functions]).opening([user("Q")])
        return tokenizer.decode(ids).partition("<|im_middle|>")[2].partition("<|im_end|>")[0]

    assert shown({"name": "weather", "description": "Looks.", "parameters": SCHEMA}, {"name": "ping"}) == DECLARED
    assert shown({"parameters": {"properties": {"x": {"not": {}}}}, "name": "f"}) == (
        '[{"function": {"name": "f", "parameters": {"properties": {"x": {"not": {}}}}}, "type": "function"}]'
    )
    assert kimi_variables(TEMPLATES["qwen3"], TOOLS) == {}
