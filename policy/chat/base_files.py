"""What a base's JSON files say of its tokens. A vision checkpoint keeps its language model's keys in `text_config`."""

from pathlib import Path
from typing import Any

from nibble.core.errors import InputError
from nibble.core.files import read_json

KIMI_RANKS = "tiktoken.model"


def vocabulary_size(folder: Path) -> int:
    config = read_json(folder / "config.json")
    if size := (config.get("text_config") or config).get("vocab_size"):
        return int(size)
    from transformers import AutoConfig  # Gemma 3 leaves out every key that has its default value.

    try:
        return int(AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config().vocab_size)
    except (ValueError, AttributeError):
        raise InputError(f"{folder / 'config.json'} gives no vocab_size: restore the file") from None


def configured_ends(folder: Path) -> list[int]:
    config = optional_json(folder / "config.json")
    places = config, config.get("text_config") or {}, optional_json(folder / "generation_config.json")
    named = (place.get("eos_token_id") for place in places)
    return [end for ends in named if ends is not None for end in (ends if isinstance(ends, list) else [ends])]


def processor_template(folder: Path) -> str | None:
    """Some vision checkpoints have a template only for their processor, in a file that no tokenizer reads."""
    return optional_json(folder / "chat_template.json").get("chat_template")


def has_kimi_tokenizer(folder: Path) -> bool:
    """A file of ranks does not say how text is split, so it serves only where the config names Kimi's tokenizer."""
    named = str(optional_json(folder / "tokenizer_config.json").get("auto_map"))
    return "tokenization_kimi." in named and (folder / KIMI_RANKS).is_file()


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
