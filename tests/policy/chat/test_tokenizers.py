"""A base's tokenizer, template and end tokens, from its files as they are published."""

import base64
import json

import pytest

from nibble.core.errors import InputError
from nibble.core.turns import assistant, user
from nibble.policy.chat.base_files import vocabulary_size
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.chat.template import ChatTemplate
from nibble.policy.chat.tokenizer import load_tokenizer
from nibble.rl.store.tokenizer_digests import template_digest, tokenizer_digest
from tests.support.models.chat_bases import TEMPLATES, chat_base, read_rows

# As tiktoken splits their text with Kimi's pattern.
PIECES = ["你好", "World's", " HTTPServer", " camel", "Case", " DON'T", " ", "123", "45", "漢字", "かな", "  ", " x"]
PIECES += [" ?!\n\n", "Été", " \n", "\ty"]
KIMI = (
    "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_user|>' * add_generation_prompt }}"
)
KIMI_CONFIG = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.Config"}, "vocab_size": 9000}
KIMI_CONFIG["rope_scaling"] = {"type": "yarn", "factor": 32.0}


def change(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


@pytest.fixture(autouse=True)
def never_asks(monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "y")
    yield
    assert not asked


def kimi_base(folder):
    """Every run of the text's bytes is a token, so only the pattern decides where the text is cut."""
    text = "".join(PIECES).encode()
    runs = {text[start:end] for end in range(len(text) + 1) for start in range(end)}
    tokens = sorted(runs | {bytes([byte]) for byte in range(256)}, key=lambda token: (len(token), token))
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    named = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 7: "<|im_user|>", 255: "[PAD]"}
    added = {len(tokens) + at: {"content": content, "special": True} for at, content in named.items()}
    auto_map = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    change(folder / "tokenizer_config.json", added_tokens_decoder=added, auto_map=auto_map, eos_token="[EOS]")
    change(folder / "config.json", **KIMI_CONFIG)
    (folder / "chat_template.jinja").write_text(KIMI)
    for name in ("tokenization_kimi.py", "own.py"):
        (folder / name).write_text("raise SystemExit('code of the repository was run')")
    return {token: rank for rank, token in enumerate(tokens)}


def test_kimis_tokenizer_is_built_from_its_ranks(tmp_path):
    ranks = kimi_base(tmp_path)
    template, text, first = ChatTemplate(tmp_path), "".join(PIECES), len(ranks)
    ids = tuple(ranks[piece.encode()] for piece in PIECES)
    assert template.opening([user(text)]) == (first + 7, *ids, first + 2, first + 7)
    assert template.stop_ids == {first + 1, first + 2}
    assert template.read((), (*ids, first + 3, first + 2)).answer == f"{text}<|reserved_token_{first + 3}|>"
    assert max(template.encode("[PAD]<|im_end|>")) < first

    digest = tokenizer_digest(tmp_path)
    with (tmp_path / "tiktoken.model").open("ab") as file:
        file.write(b"enp6 %d\n" % first)
    assert tokenizer_digest(tmp_path) != digest
    with pytest.raises(InputError, match=r"do not follow tiktoken\.model"):
        load_tokenizer(tmp_path)
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=r"cannot read .*tiktoken\.model"):
        load_tokenizer(tmp_path)


def test_an_unknown_family_loads_and_a_tokenizer_that_needs_code_is_refused(tmp_path):
    tokenizer = chat_base(tmp_path, KIMI)
    change(tmp_path / "config.json", **KIMI_CONFIG)
    assert load_tokenizer(tmp_path).encode("It is 42.") == tokenizer.encode("It is 42.")
    change(tmp_path / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    with pytest.raises(InputError, match="needs code from its repository"):
        load_tokenizer(tmp_path)


def test_a_vision_checkpoint_keeps_its_keys_and_its_template_elsewhere(tmp_path):
    tokenizer = chat_base(tmp_path, source := TEMPLATES["gemma3"])
    outer, inner = tokenizer.convert_tokens_to_ids(["<|user|>", "<|system|>"])
    text_config = {"vocab_size": 900, "eos_token_id": inner}
    change(tmp_path / "config.json", vocab_size=5, eos_token_id=[outer], text_config=text_config)
    digest = template_digest(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    change(tmp_path / "chat_template.json", chat_template=source)
    assert template_digest(tmp_path) == digest
    assert {outer, inner} < ChatTemplate(tmp_path).stop_ids
    turns = [user("Q"), assistant("A")]
    (sample,) = read_rows(tmp_path, {"messages": turns}).training
    assert tokenizer.decode(sample.ids) == tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
    assert read_rows(tmp_path, {"input_ids": [1, 899], "labels": [1, 899]}).training[0].ids == (1, 899)

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}))
    assert vocabulary_size(tmp_path) == 262208


def test_deepseek_v32_is_refused_until_it_is_given_a_template(tmp_path):
    tokenizer = chat_base(tmp_path, TEMPLATES["deepseekv3_v6"])
    change(tmp_path / "config.json", model_type="deepseek_v32")
    file = (tmp_path / "chat_template.jinja").rename(tmp_path / "mine.jinja")
    with pytest.raises(InputError, match=r"without a chat template: set chat\.template"):
        ChatTemplate(tmp_path)
    chat = ChatSettings(template=str(file), options={"enable_thinking": True})
    expected = tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True, thinking=True, return_dict=False)
    assert list(ChatTemplate(tmp_path, chat).opening([user("Q")])) == expected
    assert template_digest(tmp_path, chat.template_text()) != template_digest(tmp_path, "another")
    file.unlink()
    with pytest.raises(InputError, match=r"cannot read chat\.template"):
        ChatTemplate(tmp_path, chat)
