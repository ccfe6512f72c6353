"""Checksums of what a base's tokenizer and chat template do, which saving them again leaves the same."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from nibble.core.errors import InputError
from nibble.policy.chat.base_files import (
    KIMI_RANKS,
    configured_ends,
    has_kimi_tokenizer,
    optional_json,
    processor_template,
)

# It shows the normalizer, the splitting and the tokens that are put around a text. Stored digests depend on it.
_PROBE = "The cat's 1234567 ÉTÉ e\u0301 \ufb01n,  don't\n\n\tf(x) = 3.14; 你好 Привет 🙂"


def tokenizer_digest(folder: Path) -> str | None:
    """None if there is no tokenizer."""
    return _digest(facts) if (facts := _facts(folder, with_frame=True)) else None


def tokenizer_difference(policy: Path, teacher: Path) -> str | None:
    """Why the policy's ids would mean something else to the teacher, which may have more tokens."""
    ours, theirs = _facts(policy, with_frame=False), _facts(teacher, with_frame=False)
    if not (ours and theirs):
        return f"{teacher if ours else policy} has no tokenizer.json"
    if wrong := [(number, token) for token, number in ours[0].items() if theirs[0].get(token) != number]:
        number, token = min(wrong)
        return f"{len(wrong):,} tokens differ, such as {token!r}, which is {number} to the policy"
    return None if ours[1:] == theirs[1:] else "it splits text differently"


def _facts(folder: Path, with_frame: bool) -> list[Any] | None:
    """Each token's id, and then how text is split. transformers would load torch into the driver."""
    added = optional_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    added = {token["content"]: int(number) for number, token in added.items()}
    if has_kimi_tokenizer(folder):
        return [added, hashlib.sha256((folder / KIMI_RANKS).read_bytes()).hexdigest()]
    if not (tokenizer := _load(folder)):
        return None
    merges = json.loads(tokenizer.to_str())["model"].get("merges")
    return [tokenizer.get_vocab() | added, merges, tokenizer.encode(_PROBE, add_special_tokens=with_frame).ids]


def template_digest(folder: Path, replacement: str | None = None) -> str:
    """With the end tokens, from whichever of their files transformers would take them."""
    config, file = optional_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.is_file() else config.get("chat_template")
    if isinstance(template, list):
        template = next((one["template"] for one in template if one["name"] == "default"), None)
    if other := replacement or (not template and processor_template(folder)):
        template = other
    end = config.get("eos_token") or optional_json(folder / "special_tokens_map.json").get("eos_token")
    ids = set(configured_ends(folder))
    if end and (tokenizer := _load(folder)):  # Saving again may spell out one that the configs already list.
        ids.update(tokenizer.encode(end["content"] if isinstance(end, dict) else end, add_special_tokens=False).ids)
    return _digest([template, sorted(ids)])


def _load(folder: Path) -> Tokenizer | None:
    if not (path := folder / "tokenizer.json").is_file():
        return None
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"cannot read {path} ({error}): restore the file") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
