"""Folders with a small tokenizer of either usual kind, and one of the real chat templates that TRL installs."""

import functools
import json
import re
from importlib.metadata import distribution
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from nibble.rl.data.sft_data import read_sft_data

TEMPLATES = {
    path.stem: path.read_text("utf-8")
    for path in sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
}
KINDS = ("bytes", "metaspace")
_CORPUS = [
    "What is six times seven? It is 42. And twice that? It is 84.\n\nSix sevens make 42.\n\n\nBe brief. Double it.",
    "system\nuser\nassistant\nmodel final analysis <think> </think> <| |> end",
]
_MARKER = (
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|</?(?:think|tool_call|assistant|user)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
)
_NOT_SPECIAL = re.compile(r"think|tool_call|User|Assistant|<\|user\|>|</?assistant>")  # As Qwen and DeepSeek have them.
_LISTED_ENDS = ("</s>", "<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>")  # As these models' configs do.


@functools.cache
def _trained(kind):
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # As Mistral's: a space before the text's first word only, and merges across words.
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
        alphabet = sorted({*"".join(TEMPLATES.values()), *map(chr, range(32, 127))})
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], max_token_length=6)
    trainer.show_progress = False
    core.train_from_iterator(_CORPUS, trainer)
    return core.to_str()


def chat_base(folder, source, kind="bytes"):
    """Writes a base with this template and a token for each of its markers. Returns transformers' tokenizer."""
    core = Tokenizer.from_str(_trained(kind))
    markers = sorted({*re.findall(_MARKER, source or ""), "<|user|>", "<|assistant|>", "<|system|>"})
    core.add_tokens([AddedToken(text, normalized=False, special=not _NOT_SPECIAL.search(text)) for text in markers])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source)
    tokenizer.save_pretrained(folder)
    ends = [number for number in map(core.token_to_id, _LISTED_ENDS) if number is not None]
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(tokenizer), "eos_token_id": ends}))
    return tokenizer


def function(name, **types):
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def read_rows(base, *rows, **keys):
    (path := base / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_sft_data(path, base, 10_000, **keys)


def taught(tokenizer, sample):
    """The sample's text, with braces around what carries a loss."""
    targets, text = set(sample.targets), tokenizer.decode(sample.ids)
    edges = [at for at in range(len(sample.ids) + 1) if (at in targets) != (at - 1 in targets)]
    for at in reversed(edges):
        cut = len(tokenizer.decode(sample.ids[:at]))
        text = text[:cut] + "}{"[at in targets] + text[cut:]
    return text
