import datetime
import hashlib
import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from nibble.core.errors import InputError
from nibble.core.messages import Sample
from nibble.policy.chat.settings import ChatSettings
from nibble.rl.commands.cli import app
from nibble.rl.data.sft_data import read_sft_data, sft_batch
from nibble.rl.data.split_by_ids import held_out_by_ids
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.recipe.paths import located
from tests.support.builders import tiny_glm
from tests.support.models.chat_bases import TEMPLATES, chat_base, read_rows, taught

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


@pytest.mark.parametrize(
    ("keys", "targets"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, (2, 3)),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, (2,)),
        ({"labels": [5, 6, -100, 8], "loss_mask": [1, 0, 1, 1]}, (3,)),
        ({"labels": [5, 6, 7, 8], "position_ids": [0, 1, 2, 3], "seq_lengths": [4]}, (1, 2, 3)),
    ],
)
def test_a_token_carries_a_loss_where_every_mask_says_so(tmp_path, keys, targets):
    assert read(tmp_path, {"input_ids": [5, 6, 7, 8]} | keys) == [Sample((5, 6, 7, 8), targets)]


def test_other_tools_forms_of_a_row_mean_the_same(tmp_path):
    speakers = {"user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in CHAT[1:]]
    parts = [turn | {"content": [{"type": "text", "text": letter} for letter in turn["content"]]} for turn in CHAT]
    rows = [{"conversations": shared, "system": "Be brief."}, {"messages": parts}]
    rows += [{"prompt": CHAT[:2], "completion": CHAT[2:]}, {"prompt": CHAT[:4], "completion": CHAT[4:]}]
    tokenizer = AutoTokenizer.from_pretrained(tiny_glm())
    assert [taught(tokenizer, sample) for sample in read(tmp_path, *rows)] == [
        *3 * ["Be brief.Hi{Yo<eos>}Go{run<eos>}"],
        "Be brief.HiYo<eos>Go{run<eos>}",
    ]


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
        ({"prompt": "a", "completion": None}, "null for .'completion"),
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
        (json.loads(IDS) | {"position_ids": [0, 0]}, "position_ids are not those of one whole sequence"),
        (json.loads(IDS) | {"seq_lengths": [1, 1]}, "seq_lengths are not those of one whole sequence"),
        (json.loads(IDS) | {"completion_mask": [1]}, "completion_mask must be a list as long"),
        ({"messages": CHAT, "assistant_masks": [0, 1]}, "assistant_masks would be ignored"),
        ({"messages": CHAT, "images": ["a.png"]}, "images would be ignored"),
        ({"messages": CHAT, "weight": 2}, "every row weighs the same"),
        ({"prompt": "a", "completion": "b", "label": False}, "a reply to avoid"),
        ({"messages": CHAT, "documents": [{"text": "a"}]}, "documents .* have no effect"),
        ({"messages": CHAT, "documents": ["a"]}, "list of objects"),
        ({"messages": CHAT, "chat_template_kwargs": {"mood": 1}}, "reads mood: correct chat_template_kwargs"),
        ({"messages": CHAT, "chat_template_kwargs": "{}"}, "must be an object"),
        ({"messages": CHAT, "keep_history": "yes"}, "true or false"),
        ({"messages": [CHAT[1], CHAT[2] | {"reasoning_content": "hm"}]}, "no chat template to place"),
        ({"messages": [CHAT[1], CHAT[2] | {"thinking": "a", "reasoning": "b"}]}, "different thinking"),
        ({"messages": [CHAT[1] | {"content": [{"type": "image"}]}, CHAT[2]]}, "a part of type image"),
        ({"messages": [CHAT[1], CHAT[2], CHAT[4]]}, "no prompt before it"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "found 'narrator'"),
        ('{"prompt": "caf\udce9", "completion": "b"}', "not UTF-8"),
        pytest.param('{"a": ' + "1" * 5000 + "}", "5000 digits", id="digits"),
        pytest.param("[" * 1_000_000, "while decoding a JSON array", id="deep"),
    ],
)
def test_a_bad_row_gets_status_2_and_its_file_and_line(tmp_path, row, message):
    path, line = tmp_path / "data.jsonl", row if isinstance(row, str) else json.dumps(row)
    path.write_text(f"{IDS}\r\n\r\n{line}\r\nThis line keeps a run from starting.", "utf-8-sig", "surrogateescape")
    assert re.search(rf"data\.jsonl, line 3: .*{message}", refusal(tmp_path, path))


def test_a_folder_gets_status_2(tmp_path):
    assert "(Is a directory): name a JSONL, JSON" in refusal(tmp_path, tmp_path)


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


def numbered(numbers):
    return [{"prompt": f"Say {number}", "completion": "<think>Hm.</think>Yes."} for number in numbers]


def numbers_in(tokenizer, samples):
    return sorted(int(re.search(r"Say (\d+)", tokenizer.decode(sample.ids))[1]) for sample in samples)


def test_the_same_rows_are_held_out_whatever_the_template_the_tokenizer_and_the_date(tmp_path):
    chosen = []
    for name, kind, day in [("llama3_2", "bytes", 1), ("llama3_2", "bytes", 2), ("qwen3", "metaspace", 2)]:
        tokenizer = chat_base(base := tmp_path / f"{name}{day}", TEMPLATES[name], kind)
        data = read_rows(base, *numbered(range(100)), chat=ChatSettings(date=datetime.date(2026, 1, day)))
        chosen.append((numbers_in(tokenizer, data.validation), data.held_out))
    assert chosen == 3 * chosen[:1] and len(chosen[0][0]) == len(chosen[0][1]) == 5


def test_the_samples_of_one_row_fall_on_one_side(tmp_path):
    tokenizer = chat_base(tmp_path, TEMPLATES["qwen3"])
    rows = [{"messages": [{"role": "user", "content": f"Say {number}"}, *CHAT[2:]]} for number in range(20)]
    data = read_rows(tmp_path, *rows, validation=0.1)
    assert (len(data.training), len(data.validation)) == (36, 4)
    assert not {*numbers_in(tokenizer, data.training)} & {*numbers_in(tokenizer, data.validation)}


def test_a_stored_run_keeps_its_held_out_rows_as_the_file_grows(tmp_path):
    tokenizer = chat_base(tmp_path, None)
    first = read_rows(tmp_path, *numbered(range(100)))
    later = read_rows(tmp_path, *numbered(range(300)), held_out=sorted(first.held_out))
    assert (later.validation, later.held_out, len(later.training)) == (first.validation, first.held_out, 295)
    with pytest.raises(InputError, match="only rows that the stored run holds out"):
        read_rows(tmp_path, *numbered(numbers_in(tokenizer, first.validation)), held_out=first.held_out)


def test_a_rows_content_key_never_changes(tmp_path):
    chat_base(tmp_path, None)
    said = b'[[["user", "a", ""], ["assistant", "b", ""]], []]'
    key = hashlib.blake2b(said, digest_size=8).hexdigest()
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "c"}]
    assert read_rows(tmp_path, *rows, held_out=[key]).held_out == {key}


@pytest.mark.parametrize(
    ("name", "numbers"),  # What release 1f5d826 held out.
    [(None, [23, 70, 75, 90, 94]), ("glm5_2", [39, 45, 51, 65, 83]), ("qwen3", [10, 27, 30, 46, 83])],
)
def test_a_run_that_chose_by_ids_keeps_its_held_out_rows(tmp_path, name, numbers):
    base = shutil.copytree(tiny_glm(), tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_end|>", "<|user|>"]})
    tokenizer.chat_template = TEMPLATES.get(name)
    tokenizer.save_pretrained(base)
    rows = numbered(range(50)) + [
        {"messages": [{"role": "user", "content": f"Say {n}"}, *CHAT[2:]]} for n in range(50, 100)
    ]
    read_rows(base, *rows, chat=(chat := ChatSettings(system="Hi.")))
    data = read_rows(base, *rows, chat=chat, held_out=held_out_by_ids(base / "rows.jsonl", base, chat, None))
    assert sorted({*numbers_in(tokenizer, data.validation)}) == numbers


def test_each_epoch_sees_every_row_once_in_its_own_order():
    dealt = [row for step in range(1, 6) for row in sft_batch(range(10), 4, 0, step)]
    assert Counter(dealt[:10]) == Counter(dealt[10:]) == Counter(range(10))
    assert dealt[:10] != dealt[10:]
    assert sorted(sft_batch(range(10), 64, 0, 7)) == list(range(10))


def test_sft_takes_a_list_of_files_in_any_format(tmp_path):
    Path("a.csv").write_text("prompt,completion\nagent,007\n")
    pq.write_table(pa.Table.from_pylist([{"messages": CHAT}]), "b.parquet")
    source = located(load_recipe("mario-tiny", ["sft.data=[a.csv, b.parquet]"])).sft.data
    expected = read(tmp_path, {"prompt": "agent", "completion": "007"}, {"messages": CHAT})
    assert source == [f"{Path.cwd()}/a.csv", f"{Path.cwd()}/b.parquet"]
    assert read_sft_data(source, tiny_glm(), 100).training == expected
