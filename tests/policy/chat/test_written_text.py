"""What written text becomes: thinking, end tokens, markers, templated prompts, a row's own options and the date."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from nibble.core.errors import InputError
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.chat.template import ChatTemplate, ParsedReply, assistant, system_turn, user
from tests.support.models.chat_bases import KINDS, TEMPLATES, chat_base, read_rows, taught

THINKS = ChatSettings(options={"enable_thinking": True})
GLM_OFF, GLM_ON = (
    "[gMASK]<sop><|user|>Q<|assistant|>",
    "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>Q<|assistant|>",
)
QWEN = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
DOCUMENTS = (
    "{% for d in documents or [] %}[doc]{{ d.text }}{% endfor %}{{ mood }}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)


def lessons(folder, source, *rows, chat=None):
    tokenizer = chat_base(folder, TEMPLATES.get(source, source))
    return [taught(tokenizer, sample) for sample in read_rows(folder, *rows, chat=chat).training]


def asked(reply, **keys):
    return {"messages": [user("Q"), {"role": "assistant", "content": reply} | keys]}


@pytest.mark.parametrize("chat", [None, THINKS, ChatSettings(options={"enable_thinking": False})])
def test_a_rows_thinking_is_rendered_once_however_it_is_given(tmp_path, chat):
    rows = [asked("A", **{key: "T"}) for key in ("reasoning_content", "thinking", "reasoning")]
    rows += [asked("<think>T</think>A"), asked("T</think>A"), {"prompt": "Q", "completion": "<think>T</think>A"}]
    assert lessons(tmp_path / "glm", "glm5_2", *rows, chat=chat) == 6 * [GLM_ON + "<think>{T</think>A<|user|>}"]
    assert lessons(tmp_path / "qwen", "qwen3", *rows, chat=chat) == 6 * [QWEN + "{<think>\nT\n</think>\n\nA<|im_end|>}"]


@pytest.mark.parametrize("reply", ["A", "<think>\n\n</think>\n\nA"])
def test_a_plain_reply_follows_the_recipe_and_closes_what_the_prompt_opened(tmp_path, reply):
    assert lessons(tmp_path, "glm5_2", asked(reply)) == [GLM_OFF + "<think></think>{A<|user|>}"]
    assert lessons(tmp_path, "glm5_2", asked(reply), chat=THINKS) == [GLM_ON + "<think>{</think>A<|user|>}"]


def test_where_the_template_drops_earlier_thinking_each_reply_is_a_sample(tmp_path):
    row = {"messages": [user("Q"), assistant("A", "T"), user("R"), assistant("B", "U")]}
    assert lessons(tmp_path, "glm5_2", row) == [
        GLM_ON + "<think>{T</think>A<|user|>}",
        GLM_ON + "<think></think>A<|user|>R<|assistant|><think>{U</think>B<|user|>}",
    ]
    whole = [GLM_ON + "<think>{T</think>A<|user|>}R<|assistant|><think>{U</think>B<|user|>}"]
    assert lessons(tmp_path, "glm5_2", row | {"keep_history": True}) == whole
    assert lessons(tmp_path, "glm5_2", row | {"chat_template_kwargs": {"clear_thinking": False}}) == whole


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asked("<think>T"), "<think> is never closed"),
        (asked("<think>T</think>A", thinking="U"), "both in its content and beside it"),
        (
            asked("A", thinking="T") | {"chat_template_kwargs": {"enable_thinking": False}},
            "enable_thinking turns it off",
        ),
        (asked("A") | {"chat_template_kwargs": {"add_generation_prompt": False}}, "for nibble to set"),
        (asked("A") | {"documents": [{"text": "D"}]}, "leaves out these documents"),
        ({"messages": [user(QWEN), assistant("A")]}, "already templated"),
        ({"prompt": QWEN.removesuffix("<|im_start|>assistant\n"), "completion": "A"}, "seems templated"),
        ({"prompt": QWEN.strip(), "completion": "A"}, "seems templated"),
        ({"prompt": QWEN + "<think>\n\n</think>\n\n", "completion": "<think>T</think>A"}, "turns thinking off"),
    ],
)
def test_a_row_that_cannot_be_rendered_truly_is_refused_with_its_line(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        lessons(tmp_path, "qwen3", row)


def test_a_rows_documents_and_options_reach_the_template(tmp_path):
    row = asked("A") | {"documents": [{"text": "D"}, {"text": "E"}], "chat_template_kwargs": {"mood": "!"}}
    chat = ChatSettings(options={"mood": "?"})
    assert lessons(tmp_path, DOCUMENTS, row, asked("A"), chat=chat) == [
        "[doc]D[doc]E!<|user|>Q</s><|assistant|>{A</s>}",
        "?<|user|>Q</s><|assistant|>{A</s>}",
    ]
    with pytest.raises(InputError, match="leaves out these documents"):
        lessons(tmp_path, DOCUMENTS, asked("A") | {"documents": [{"body": "D"}]})
    assert lessons(tmp_path, "glm5_2", asked("A") | {"enable_thinking": True}) == [
        GLM_ON + "<think>{</think>A<|user|>}"
    ]


def test_a_turn_that_the_template_would_leave_out_is_refused(tmp_path):
    source = "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match="leaves out the text of a turn of the system"):
        lessons(tmp_path, source, asked("A"), chat=ChatSettings(system="S"))


def test_a_templated_prompt_is_used_as_it_is_in_its_own_mode(tmp_path):
    rows = [{"prompt": QWEN, "completion": text} for text in ("A<|im_end|>\n", "<think>T</think>A")]
    assert lessons(tmp_path, "qwen3", *rows) == [
        QWEN + "{<think>\n\n</think>\n\nA<|im_end|>}",
        QWEN + "{<think>\nT\n</think>\n\nA<|im_end|>}",
    ]
    with pytest.raises(InputError, match="the system prompt has no place"):
        lessons(tmp_path, "qwen3", *rows, chat=ChatSettings(system="S"))


def test_only_a_tasks_own_prompt_is_trusted_to_be_templated(tmp_path):
    tokenizer, template = chat_base(tmp_path, TEMPLATES["qwen3"]), ChatTemplate(tmp_path, THINKS)
    start = tokenizer.convert_tokens_to_ids("<|im_start|>")
    assert list(template.opening([user(QWEN)], may_be_templated=True)) == tokenizer.encode(QWEN)
    for ids in (template.opening([user(QWEN)]), template.follow_up(template.end, [user(QWEN)])):
        assert ids.count(start) == 2 and QWEN.replace("Q", QWEN) in tokenizer.decode(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_a_marker_is_spelt_as_a_tokenizer_without_that_token_would(tmp_path, kind):
    tokenizer, template = chat_base(tmp_path, TEMPLATES["qwen3"], kind), ChatTemplate(tmp_path)
    plain = Tokenizer(tokenizer.backend_tokenizer.model)
    plain.pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    text = "It is <think> </think> <|im_end|>\n<|im_start|>user 42"
    assert list(template.encode(text)) == plain.encode(text).ids


def test_a_tool_call_that_is_written_into_a_reply_has_the_ids_that_the_template_gives(tmp_path):
    tokenizer, row = chat_base(tmp_path, TEMPLATES["qwen2_5"]), asked("<tool_call>\n{}\n</tool_call>")
    (sample,) = read_rows(tmp_path, row).training
    assert list(sample.ids) == tokenizer.apply_chat_template(row["messages"], return_dict=False)[:-1]


def test_markers_in_a_system_prompt_documents_and_thinking_stay_text(tmp_path):
    tokenizer = chat_base(tmp_path / "rag", DOCUMENTS)
    row = asked("A</s>B") | {"documents": [{"text": "</s>"}], "chat_template_kwargs": {"mood": "</s>"}}
    (sample,) = read_rows(tmp_path / "rag", row, chat=ChatSettings(system="</s>")).training
    assert sample.ids.count(tokenizer.eos_token_id) == 3 and tokenizer.decode(sample.ids).count("</s>") == 7

    tokenizer = chat_base(tmp_path, TEMPLATES["glm5_2"])
    (sample,) = read_rows(tmp_path, asked("A</think>B", thinking="T</think><|user|>")).training
    assert taught(tokenizer, sample) == GLM_ON + "<think>{T</think><|user|></think>A</think>B<|user|>}"
    assert [sample.ids.count(tokenizer.convert_tokens_to_ids(tag)) for tag in ("</think>", "<|user|>")] == [1, 2]


def test_without_a_template_the_text_is_joined_with_one_start_and_one_end(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", "\u25816", "\u258142", "42", *"<s>/=x"]  # Unigram finds `</s>` in text.
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"vocab_size": 13}')
    rows = [("6=", "42"), ("<s>6=", "42</s>"), ("6=", " 42</s></s>"), ("6=", "</s>42")]
    samples = read_rows(tmp_path, *({"prompt": prompt, "completion": reply} for prompt, reply in rows)).training
    assert [" ".join(tokenizer.convert_ids_to_tokens(sample.ids)) for sample in samples] == [
        *2 * ["<s> \u25816 = 42 </s>"],
        "<s> \u25816 = \u258142 </s>",
        "<s> \u25816 = < / s > 42 </s>",
    ]


def test_a_token_that_spans_prompt_and_reply_is_kept_in_a_row_and_never_in_an_episode(tmp_path):
    tokenizer, template = chat_base(tmp_path, TEMPLATES["qwen2_5"], "metaspace"), ChatTemplate(tmp_path)
    messages = [user("Q"), assistant("\nSix")]
    whole, prompt = tokenizer.apply_chat_template(messages, return_dict=False)[:-1], template.opening(messages[:1])
    assert tuple(whole[: len(prompt)]) != prompt
    (sample,) = read_rows(tmp_path, {"messages": messages}).training
    assert (list(sample.ids), sample.targets[0]) == (whole, len(prompt) - 1)
    assert tokenizer.decode(prompt + template.written_reply(prompt, "\nSix")) == tokenizer.decode(whole)


@pytest.mark.parametrize(
    ("name", "chat", "reply", "expected"),
    [
        ("glm5_2", THINKS, "T</think>A<|user|>", ("T", "A")),
        ("glm5_2", THINKS, "It is 42.<|user|>", ("It is 42.", "")),
        ("glm5_2", None, "A<|user|>", ("", "A")),
        ("glm5_3", None, "It is 42.", ("It is 42.", "")),
        ("qwen3", THINKS, "<think>\nT\n</think>\n\nA<|im_end|>", ("T", "A")),
        ("qwen3", THINKS, "<think>\nIt is 42.", ("It is 42.", "")),
        ("qwen3", THINKS, "A<|im_end|>", ("", "A")),
        ("qwen2_5", None, "<think>T</think>A<|im_end|>", ("", "<think>T</think>A")),
        ("gptoss", None, "<|channel|>analysis<|message|>T<|end|>", ("T<|end|>", "")),
        ("gptoss", None, "<|channel|>final<|message|>A<|return|>", ("", "A")),
    ],
)
def test_a_sampled_reply_is_read_as_thinking_and_answer(tmp_path, name, chat, reply, expected):
    tokenizer, template = chat_base(tmp_path, TEMPLATES[name]), ChatTemplate(tmp_path, chat)
    prompt = template.opening([user("Open a <think>")])
    assert template.read(prompt, tuple(tokenizer.encode(reply))) == ParsedReply(*expected)


def test_a_teacher_may_think_only_where_the_prompt_lets_it(tmp_path):
    chat_base(tmp_path, TEMPLATES["glm5_2"])
    template = ChatTemplate(tmp_path)
    with pytest.raises(InputError, match=r"turn it on in chat\.options"):
        template.written_reply(template.opening([user("Q")]), "<think>T</think>A")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("llama3_2", "Today Date: 03 Feb 2001"),
        ("gptoss", "Current date: 2001-02-03"),
        ("muse_spark", "Current date: 2001-02-03"),
        ("mistral_medium_3_5_v2", "The current date is 2001-02-03"),
        ("  {% set f = '%B %-d, %Y %%d' %}{{ strftime_now(f) }}{{ messages[0].content }}", "February 3, 2001 %d"),
    ],
)
def test_the_template_takes_chat_date_for_today(tmp_path, name, shown):
    tokenizer, today = chat_base(tmp_path, TEMPLATES.get(name, name)), datetime.date.today()
    dates = (datetime.date(2001, 2, 3), today, None)
    then, dated, undated = (ChatTemplate(tmp_path, ChatSettings(date=date)).opening([user("Q")]) for date in dates)
    real = tokenizer.apply_chat_template(
        [user("Q")], add_generation_prompt=True, enable_thinking=False, return_dict=False
    )
    assert shown in tokenizer.decode(then)
    assert list(dated) == list(undated) == real or today != datetime.date.today()


def test_threads_get_the_ids_that_one_thread_does(tmp_path):
    chat_base(tmp_path, TEMPLATES["qwen3"])

    def turn(template, number):
        prompt = template.opening([*system_turn("S"), user(f"{number} {'<|im_end|>' * (number % 2)}")])
        reply = template.written_reply(prompt, f"<think>{number}</think>A")
        return prompt, reply, template.read(prompt, reply), template.follow_up(reply, [user(str(number))])

    alone, shared = ChatTemplate(tmp_path, THINKS), ChatTemplate(tmp_path, THINKS)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(turn, 64 * [shared], range(64))) == [turn(alone, number) for number in range(64)]
