import json
import shutil
from collections import Counter

import pytest
from transformers import AutoTokenizer

from policy.errors import InputError
from policy.messages import Sample
from rl.sft_data import read_sft_data, sft_batch
from tests.builders import tiny_glm

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yo"},
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": "run"},
]


def read(tmp_path, *rows, base=None):
    path = tmp_path / "data.jsonl"
    path.write_text("\r\n\r\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows), "utf-8-sig")
    return read_sft_data(path, base or tiny_glm(), token_budget=100)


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
        ({"messages": [CHAT[1], CHAT[2] | {"weight": 0}]}, "weight would be ignored"),
        ({"input_ids": [0, 1, 2], "labels": [-100, 1, 2], "attention_mask": [0, 1, 1]}, "padding"),
        ({"messages": CHAT[:2]}, "carries a loss"),
        ({"input_ids": [1, 448], "labels": [1, 448]}, "from 0 to 447"),
        ({"input_ids": [1, 2]}, "as long as input_ids"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "unshifted"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "carries a loss"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, row, message):
    with pytest.raises(InputError, match=rf"data\.jsonl, line 3: .*{message}"):
        read(tmp_path, {"input_ids": [1, 2], "labels": [1, 2]}, row)


def test_each_epoch_sees_every_row_once_in_its_own_order():
    dealt = [row for step in range(1, 6) for row in sft_batch(range(10), 4, 0, step)]
    assert Counter(dealt[:10]) == Counter(dealt[10:]) == Counter(range(10))
    assert dealt[:10] != dealt[10:]
    assert sorted(sft_batch(range(10), 64, 0, 7)) == list(range(10))
