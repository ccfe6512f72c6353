"""Rows with tools, and Alpaca's rows, in each layout that other trainers take."""

import json

import pyarrow
import pytest

from nibble.core.errors import InputError
from nibble.core.turns import assistant, tool_call, tool_result, user
from nibble.rl.data.sft_rows import content_key, parse_row
from tests.support.models.chat_bases import TEMPLATES, chat_base, function, read_rows, taught

TOOLS, ARGUMENTS = [function("add", a="integer", b="string")], {"a": 2, "b": "007"}
CALL = {"name": "add", "arguments": ARGUMENTS}


def exchange(*calls, text=""):
    return [user("Add."), {"role": "assistant", "content": text or None, "tool_calls": list(calls)}, *RESULT]


RESULT = [tool_result("9"), assistant("Nine.")]
ROW = {"tools": TOOLS, "messages": exchange(tool_call("add", ARGUMENTS))}


def key_of(row):
    return content_key(parse_row(row, 100))


def test_each_layout_of_a_call_has_the_templates_ids_and_no_loss_on_the_result(tmp_path):
    tokenizer = chat_base(tmp_path, TEMPLATES["glm5_2"])
    as_text = CALL | {"arguments": '{"a":2,"b":"007"}'}
    shared = [("human", "Add."), ("function_call", json.dumps(CALL)), ("observation", "9"), ("gpt", "Nine.")]
    legacy = [user("Add."), {"role": "assistant", "function_call": as_text}, {"role": "function", "content": "9"}]
    rows = [
        ROW,
        {"tools": json.dumps(TOOLS), "messages": exchange({"id": "c1", "type": "function", "function": as_text})},
        {"tools": TOOLS, "messages": exchange({"name": "add", "parameters": ARGUMENTS})},
        {"tools": json.dumps([TOOLS[0]["function"]]), "conversations": [{"from": a, "value": b} for a, b in shared]},
        {"functions": [TOOLS[0]["function"]], "messages": [*legacy, RESULT[1]]},
        {"tools": TOOLS, "prompt": ROW["messages"][:1], "completion": ROW["messages"][1:]},
        ROW | {"keep_history": True},
    ]
    first, *others = read_rows(tmp_path, *rows).training
    assert others == [first] * 6
    assert len({*map(key_of, rows)}) == 1
    whole = tokenizer.apply_chat_template(ROW["messages"], tools=TOOLS, enable_thinking=False, tokenize=False)
    assert list(first.ids) == tokenizer.encode(whole + "<|user|>")
    assert taught(tokenizer, first).partition("Add.")[2] == (
        "<|assistant|><think></think>{<tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value><arg_key>b</arg_key>"
        "<arg_value>007</arg_value></tool_call><|observation|>}<tool_response>9</tool_response>"
        "<|assistant|><think></think>{Nine.<|user|>}"
    )


def test_a_call_that_is_written_into_the_content_ends_as_a_call_does(tmp_path):
    tokenizer = chat_base(tmp_path, TEMPLATES["glm5_2"])
    row = {"messages": [user("Add."), assistant("<tool_call>add</tool_call>"), *RESULT]}
    for sample in read_rows(tmp_path, row, row | {"keep_history": True}).training:
        assert "{<tool_call>add</tool_call><|observation|>}<tool_response>9" in taught(tokenizer, sample)


def test_the_nulls_with_which_a_table_pads_its_rows_are_not_taught(tmp_path):
    chat_base(tmp_path, TEMPLATES["qwen2_5"])
    other = {"tools": [function("greet", who="string")], "messages": exchange(tool_call("greet", {"who": "Al"}))}
    rows = [ROW, other, {"instruction": "a", "output": "b"}, {"input_ids": [1, 2], "labels": [1, 2]}]
    padded = pyarrow.array(rows).to_pylist()
    assert padded[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == ARGUMENTS | {"who": None}
    assert [*map(key_of, padded)] == [*map(key_of, rows)]


def test_a_null_that_was_meant_is_kept():
    tool = function("add", a="integer")
    tool["function"]["parameters"]["properties"]["a"]["default"] = None
    row = parse_row({"tools": [tool], "messages": exchange(tool_call("add", {"a": None}))}, 100)
    assert (row.tools, row.messages[1]["tool_calls"]) == ([tool], [tool_call("add", {"a": None})])


def test_calls_need_no_tools_and_no_way_to_read_them(tmp_path):
    tokenizer = chat_base(tmp_path / "a", TEMPLATES["deepseekv3_v5"])
    (sample,) = read_rows(tmp_path / "a", {"messages": ROW["messages"]}).training
    assert 'add<\uff5ctool\u2581sep\uff5c>{"a": 2, "b": "007"}' in tokenizer.decode(sample.ids)
    tokenizer = chat_base(tmp_path / "b", TEMPLATES["olmo3_instruct"])
    sample = read_rows(tmp_path / "b", ROW).training[0]
    assert '{<function_calls>add(a=2, b="007")</function_calls>' in taught(tokenizer, sample)


def test_alpacas_rows(tmp_path):
    tokenizer = chat_base(tmp_path, "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]")
    rows = [
        {"instruction": "Add.", "input": "", "output": "9", "text": "ignored"},
        {"instruction": "Add.", "input": "2 7", "output": "9", "system": "Be brief.", "history": [["Hi", "Yo"]]},
    ]
    assert [taught(tokenizer, sample) for sample in read_rows(tmp_path, *rows).training] == [
        "[user]Add.</s>[assistant]{9</s>}",
        "[system]Be brief.</s>[user]Hi</s>[assistant]{Yo</s>}[user]Add.\n2 7</s>[assistant]{9</s>}",
    ]


def test_a_rows_key_covers_its_tools_and_calls():
    rows = [ROW, {"messages": ROW["messages"]}, ROW | {"messages": exchange(tool_call("add", {"a": 3}))}]
    assert len({*map(key_of, rows)}) == 3


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        (None, ROW, "no chat template to show the tools"),
        (None, {"messages": ROW["messages"]}, "no chat template to place tool_calls"),
        (None, ROW | {"tools": "[{"}, "as tools, which is not JSON"),
        (None, ROW | {"tools": [{"description": "a"}]}, "a function's name"),
        (None, ROW | {"chat_template_kwargs": {"tools": TOOLS}}, "keep one"),
        (None, {"input_ids": [1, 2], "labels": [1, 2], "tools": TOOLS}, "tools would be ignored"),
        (None, {"messages": exchange(CALL | {"arguments": "{"})}, "arguments of add, which is not JSON"),
        (None, {"messages": exchange(CALL | {"arguments": '{"a": "\\ud83d"}'})}, "valid Unicode"),
        (None, {"messages": exchange({"name": "add", "args": ARGUMENTS})}, "args of a call to add would be ignored"),
        (None, {"instruction": "a", "output": "b", "history": ["c"]}, "its history holds 'c'"),
        (None, {"instruction": "a", "input": 7, "output": "b"}, "its input is not plain text"),
        ("smollm2", ROW, "leaves out the tools"),
        ("smollm2", {"messages": ROW["messages"]}, "leaves out a reply's tool_calls"),
        ("gptoss", ROW | {"messages": exchange(CALL, CALL)}, "one tool call a reply"),
        ("llama3_1", ROW | {"messages": exchange(CALL, text="Let me add.")}, "leaves out the text beside a tool call"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, name, row, message):
    chat_base(tmp_path, TEMPLATES.get(name))
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path, row)
