"""`tiny-map`: a small random Llama with a chat template, whose tokens suit Mario's map.

It cannot read the rules, so its embeddings stand in for them: tiles of one kind, and numbers that are close, lie near
each other. Nothing in it says what to press. Users' adapters depend on every weight and token here.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from nibble.core.drafts import write_folder
from nibble.core.seeds import derive_seed
from nibble.policy.base.testbed import lasting_normal
from nibble.policy.models.skeleton import anatomy_of, empty_model
from nibble.policy.tensor_files import write_tensors

_SHAPE: dict[str, Any] = dict(
    hidden_size=96,
    intermediate_size=192,
    num_hidden_layers=3,
    num_attention_heads=6,
    num_key_value_heads=6,
    head_dim=16,
    rope_parameters={"rope_type": "default", "rope_theta": 20.0},
    max_position_embeddings=65536,
)
_MARKERS = "<pad>", "<eos>", "<system>", "<user>", "<assistant>"
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}"
    "{% if message.role == 'assistant' %}<eos>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_KINDS = {"air": ".o+FA", "solid": "#?v>S=", "pit": "~", "Mario": "M", "foe": "EX*"}
_KIND_OF = {symbol: kind for kind, symbols in _KINDS.items() for symbol in symbols}
_PRESSES = "run", "walk", "jump", "hop", "back", "left", "down", "wait"
_REPLIES = [*_PRESSES, *(f", {press}" for press in _PRESSES), *(f" x{count}" for count in range(2, 9)), "<eos>"]
_GAUGES = {"x": range(256), "y": range(-3, 16), "offset": range(10), "speed": range(-4, 5), "rise": range(-5, 6)}
_TILE = f"[{re.escape(''.join(_KIND_OF))}]"
_PIECE = rf" ?[a-z]+:-?\d+|\.\d| x\d|,? ?[a-z]{{3,}}|\n?{_TILE}{{1,4}}"


def write_testbed(folder: Path) -> None:
    write_folder(folder, {"testbed": "tiny-map"}, _fill)


def _fill(draft: Path) -> None:
    features = dict(_pieces())
    tokenizer, pieces = _make_tokenizer(list(features))
    config = LlamaConfig(**_SHAPE, vocab_size=len(pieces), bos_token_id=None, eos_token_id=1, pad_token_id=0)
    config.architectures, config.dtype = ["LlamaForCausalLM"], torch.bfloat16
    weights = {name: _draw(name, shape) for name, shape in anatomy_of(empty_model(config)).shapes.items()}
    weights["model.embed_tokens.weight"] = np.array([_sum_of(features.get(one, {one: 1})) for one in pieces])
    # What no reply holds shares one direction of the head, so that an adapter can rule it all out at once.
    outputs = ({f"say {one}": 1.0} if one in _REPLIES else {"say other": 1, f"say {one}": 0.1} for one in pieces)
    weights["lm_head.weight"] = np.array([*map(_sum_of, outputs)]) * 0.2
    tensors = {name: torch.from_numpy(weight).float().bfloat16() for name, weight in weights.items()}
    write_tensors(draft / "model.safetensors", tensors)
    config.save_pretrained(draft)
    tokenizer.save_pretrained(draft)


def _pieces() -> Iterator[tuple[str, dict[str, float]]]:
    """Each token, with the weight of each feature in its embedding."""
    for word in (
        *_REPLIES[:-1],
        *(space + motion for motion in ("ground", "rising", "falling") for space in ("", " ")),
    ):
        yield word, {word: 1}
    for tenths in range(10):
        yield f".{tenths}", {"tenths": 0.7, "tenths' size": tenths / 4.5 - 1}
    for (name, values), space in itertools.product(_GAUGES.items(), ("", " ")):
        for place, value in enumerate(values):
            size = 2 * place / (len(values) - 1) - 1
            yield f"{space}{name}:{value}", {name: 0.7, f"{name}'s size": size, f"{name}:{value}": 0.3}
    for count, start in itertools.product((1, 2, 4), ("", "\n")):
        for tiles in itertools.product(_KIND_OF, repeat=count):
            if count < 4 or _is_common(start + "".join(tiles)):
                kinds = {
                    f"{start}{at}{_KIND_OF[tile]}": 0.6 for at, tile in enumerate(tiles) if _KIND_OF[tile] != "air"
                }
                own = {f"{start}{at}{tile}": 0.2 for at, tile in enumerate(tiles) if tile not in ".#"}
                yield start + "".join(tiles), {f"{start}{count} tiles": 0.6} | kinds | own


def _is_common(piece: str) -> bool:
    """Air and solid tiles with one other symbol, and Mario in his usual columns. Or ground and pits."""
    symbols = {*re.sub(r"^\n(.|...)M", r"\1", piece).strip()}
    return symbols <= {*"#~"} or any(symbols <= {".", "#", other} for other in "EX*=?ovF")


def _sum_of(features: dict[str, float]) -> np.ndarray:
    return np.sum([weight * _normal(name, _SHAPE["hidden_size"]) for name, weight in features.items()], axis=0)


def _draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Each layer adds little at first, so what a token says reaches the later ones."""
    if len(shape) == 1:
        return np.ones(shape)
    return _normal(name, shape) / shape[1] ** 0.5 * (0.3 if "o_proj" in name or "down_proj" in name else 1)


@functools.cache
def _normal(name: str, shape: int | tuple[int, ...]) -> np.ndarray:
    return lasting_normal(derive_seed("tiny-map", name), shape)


def _make_tokenizer(words: list[str]) -> tuple[Any, list[str]]:
    """Any other text falls apart into bytes. Also returns the text of each token."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = {to_bytes.pre_tokenize_str(word)[0][0]: word for word in (*_MARKERS, *words)}
    texts |= {byte: byte for byte in sorted(to_bytes.alphabet()) if byte not in texts}
    texts |= {name: name for name in (f"<unused{index}>" for index in range(-len(texts) % 64))}
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in texts]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_PIECE), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_MARKERS))
    named = {"pad_token": "<pad>", "eos_token": "<eos>", "chat_template": _TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named), list(texts.values())
