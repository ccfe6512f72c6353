import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from policy.errors import InputError
from policy.messages import Sample
from rl.cli import app
from rl.sft_data import read_sft_data, sft_batch
from tests.builders import tiny_glm

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yo"},
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": "run"},
]
IDS = '{"input_ids": [1, 2], "labels": [1, 2]}'


def refusal(tmp_path, data):
    overrides = [f"run_dir={tmp_path}/run", f"sft.data={data}", "trainer.token_budget=100"]
    result = CliRunner().invoke(app, ["train", "mario-tiny", *overrides], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def read(tmp_path, *rows, base=None):
    path = tmp_path / "data.jsonl"
    path.write_text("\r\n\r\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows), "utf-8-sig")
    return read_sft_data(path, base or tiny_glm(), token_budget=100).training


def test_rows_of_ids_need_no_tokenizer(tmp_path, oracle):
    row = {"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, -100]}
    assert read(tmp_path, row, row, base=oracle.base) == [Sample((5, 6, 7, 8), (2,))] * 2


def test_only_the_completion_and_its_end_carry_a_loss(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_glm())
    (sample,) = read(tmp_path, {"prompt": "gap:1 >", "completion": "jump"})
    assert (tokenizer.decode(sample.ids), sample.targets) == ("gap:1 >jump<eos>", (2, 3))


def test_messages_go_through_the_chat_template_and_train_only_the_assistant(tmp_path):
    base = shutil.copytree(tiny_glm(), tmp_path / "base")
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eos>;{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    tokenizer = AutoTokenizer.from_pretrained(base)
    (sample,) = read(tmp_path, {"messages": CHAT}, base=base)
    assert list(sample.ids) == tokenizer.apply_chat_template(CHAT, return_dict=False)[:-1]
    assert tokenizer.decode([sample.ids[at] for at in sample.targets]) == "Yo<eos>run<eos>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{not json", "not JSON"),
        ("[1]", "not a JSON object"),
        ({"text": "hello"}, "its keys are"),
        ({"prompt": "a", "completion": None}, "not plain text"),
        ({"prompt": "", "completion": "b"}, "no prompt"),
        ({"prompt": "a" * 200, "completion": "b"}, "token_budget is 100"),
        ({"prompt": "\ud83d", "completion": "b"}, "valid Unicode"),
        ({"messages": [CHAT[1], CHAT[2] | {"weight": 0.5}]}, "weight is 0.5"),
        ({"messages": [CHAT[1], CHAT[2] | {"weight": 0}]}, "carries a loss"),
        ({"messages": [CHAT[1] | {"weight": 0}, CHAT[2]]}, "weight would be ignored"),
        ({"messages": CHAT, "format_version": 2}, "upgrade nibble"),
        ({"input_ids": [0, 1, 2], "labels": [-100, 1, 2], "attention_mask": [0, 1, 1]}, "padding"),
        ({"messages": [{"role": "User", "content": "a"}]}, "found 'User'"),
        ({"messages": CHAT[:2]}, "carries a loss"),
        ({"input_ids": [1, 448], "labels": [1, 448]}, "from 0 to 447"),
        ({"input_ids": [1, 2]}, "as long as input_ids"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "unshifted"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "carries a loss"),
        ({"input_ids": [1, 2], "labels": [True, 2]}, "True: write a whole number"),
        ({"input_ids": [1, 2], "labels": [1, 2.0]}, "2.0: write a whole number"),
        ('{"input_ids": [1, 2], "labels": [1, NaN]}', "nan: write a whole number"),
        ('{"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, NaN]}', "padding"),
        ('{"prompt": "a", "completion": "b", "completion": "c"}', "duplicate key 'completion'"),
        ({"system": "s", "prompt": "a", "completion": "b"}, "system would be ignored"),
        ({"messages": CHAT, "completion": "b"}, "completion would be ignored"),
        ('{"prompt": "caf\udce9", "completion": "b"}', "not UTF-8"),
        pytest.param('{"a": ' + "1" * 5000 + "}", "too many digits", id="digits"),
        pytest.param('{"a": ' + "[" * 32 + "]" * 32 + "}", "limit of 32 levels", id="deep"),
        pytest.param("[" * 1_000_000, "limit of 32 levels", id="deeper"),
        pytest.param(" " * 8_000_001, "limit of 8,000,000 characters", id="long"),
    ],
)
def test_a_bad_row_gets_status_2_and_its_file_and_line(tmp_path, row, message):
    path, line = tmp_path / "data.jsonl", row if isinstance(row, str) else json.dumps(row)
    path.write_text(f"{IDS}\r\n\r\n{line}\r\nThis line keeps a run from starting.", "utf-8-sig", "surrogateescape")
    assert re.search(rf"data\.jsonl, line 3: .*{message}", refusal(tmp_path, path))


@pytest.mark.parametrize(("name", "message"), [(".", "a folder"), ("/dev/zero", "a device"), ("fifo", "has no rows")])
def test_what_is_no_file_gets_status_2(tmp_path, name, message):
    os.mkfifo(tmp_path / "fifo")
    assert message in refusal(tmp_path, tmp_path / name)


def test_a_row_that_the_chat_template_refuses_is_named(tmp_path):
    base = shutil.copytree(tiny_glm(), tmp_path / "base")
    (base / "chat_template.jinja").write_text("{{ raise_exception('no system turns') }}")
    with pytest.raises(InputError, match=r"line 1: .*no system turns"):
        read(tmp_path, {"messages": CHAT}, base=base)


def test_rows_may_come_from_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, IDS.encode())
    os.close(writer)
    with os.fdopen(reader):
        assert read_sft_data(Path(f"/dev/fd/{reader}"), tiny_glm(), 100).training == [Sample((1, 2), (1,))]


def test_joined_files_and_unescaped_line_separators_give_the_same_rows(tmp_path, monkeypatch):
    row = {"prompt": "é\u2028\x85 >", "completion": "jump", "score": float("nan")}
    (tmp_path / "mes données").write_text(f"\ufeff{json.dumps(row, ensure_ascii=False)}\n \n" * 2, "utf-8")
    base, expected = tiny_glm(), read(tmp_path, row, row)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_sft_data(Path("~/mes données"), base, 100).training == expected


def test_held_out_rows_are_never_trained_on_even_as_copies(tmp_path):
    def split(numbers, share=None):
        (path := tmp_path / "data.jsonl").write_text(
            "".join(f'{{"prompt": "{n}", "completion": "b"}}\n' for n in numbers)
        )
        return read_sft_data(path, tiny_glm(), 100, validation=share)

    data = split([*range(50), *range(50)], 0.2)
    assert (len(data.training), len(data.validation)) == (80, 20) and not {*data.training} & {*data.validation}
    assert {*split(range(49, -1, -1), 0.2).validation} == {*data.validation}
    assert [len(split(range(100), share).validation) for share in (None, 0)] == [5, 0]
    assert len(read(tmp_path, *({"input_ids": [n, 2], "labels": [n, 2]} for n in range(100)))) == 100
    with pytest.raises(InputError, match="too few different rows"):
        split([1] * 100, 0.1)


def test_each_epoch_sees_every_row_once_in_its_own_order():
    dealt = [row for step in range(1, 6) for row in sft_batch(range(10), 4, 0, step)]
    assert Counter(dealt[:10]) == Counter(dealt[10:]) == Counter(range(10))
    assert dealt[:10] != dealt[10:]
    assert sorted(sft_batch(range(10), 64, 0, 7)) == list(range(10))
