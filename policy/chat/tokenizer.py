"""Loading a base's tokenizer from its data files. No code of the model's repository is run."""

import base64
from pathlib import Path
from typing import Any

from nibble.core.errors import InputError
from nibble.policy.chat.base_files import KIMI_RANKS, has_kimi_tokenizer, optional_json, processor_template

_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_SPLIT = "|".join(
    (
        r"\p{Han}+",
        *(_WORD % letters for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )
)
_KIMI_RESERVED = 256  # The ids after the ranks. tokenizer_config.json names only some of them.
_DEEPSEEK_REPLY = "<\uff5cAssistant\uff5c>"


def load_tokenizer(folder: Path, template: str | None = None) -> Any:
    """`template` replaces the base's own chat template."""
    tokenizer = _kimi_tokenizer(folder) if has_kimi_tokenizer(folder) else _stock_tokenizer(folder)
    tokenizer.chat_template = template or tokenizer.chat_template or processor_template(folder)
    is_v32 = optional_json(folder / "config.json").get("model_type") == "deepseek_v32"
    if is_v32 and not tokenizer.chat_template and _DEEPSEEK_REPLY in tokenizer.get_added_vocab():
        raise InputError(
            "DeepSeek-V3.2 is a chat model that is published without a chat template: set chat.template to a Jinja "
            "file. For turns without tools, the template of deepseek-ai/DeepSeek-V3.2-Exp is a start"
        )
    return tokenizer


def _stock_tokenizer(folder: Path) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    if not (folder / "tokenizer.json").is_file():
        raise InputError(f"{folder} has no tokenizer.json: add it, or train only on rows of input_ids and labels")
    # transformers reads an unknown family's config.json as a bare config, and fails on its rope_scaling.
    is_known = optional_json(folder / "config.json").get("model_type") in (None, *CONFIG_MAPPING.keys())
    try:
        config = None if is_known else PreTrainedConfig()
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise InputError(f"cannot read the tokenizer of {folder} ({error}): restore its files") from None
        raise InputError(
            f"the tokenizer of {folder} needs code from its repository, and nibble runs none: "
            "if tokenizer.json alone gives the right ids, remove auto_map from tokenizer_config.json"
        ) from None


def _kimi_tokenizer(folder: Path) -> Any:
    from tokenizers import AddedToken
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):
        load_tiktoken_bpe = staticmethod(_read_ranks)  # transformers' own needs the tiktoken package.

    core = Converter(str(folder / KIMI_RANKS), _KIMI_SPLIT).converted()
    config, first = optional_json(folder / "tokenizer_config.json"), core.get_vocab_size()
    named = {int(number): token for number, token in config.get("added_tokens_decoder", {}).items()}
    for number in range(first, first + _KIMI_RESERVED):
        named.setdefault(number, {"content": f"<|reserved_token_{number}|>", "special": True})
    added = [named[number] for number in sorted(named)]
    core.add_tokens([AddedToken(one["content"], special=one.get("special", False), normalized=False) for one in added])
    if any(core.token_to_id(token["content"]) != number for number, token in named.items()):
        raise InputError(f"the ids in {folder / 'tokenizer_config.json'} do not follow {KIMI_RANKS}'s: restore both")
    roles = {key: config[key] for key in ("bos_token", "eos_token", "pad_token", "unk_token") if config.get(key)}
    roles = {key: token["content"] if isinstance(token, dict) else token for key, token in roles.items()}
    file = folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.is_file() else config.get("chat_template")
    return TokenizersBackend(tokenizer_object=core, chat_template=template, **roles)


def _read_ranks(tiktoken_url: str) -> dict[bytes, int]:
    try:
        pairs = (line.split() for line in Path(tiktoken_url).read_bytes().splitlines() if line)
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {tiktoken_url} ({error}): restore the file") from None
