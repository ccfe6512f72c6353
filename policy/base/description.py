"""What a checkpoint's configs say of its language model. Reading them takes no weights and no torch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nibble.core.errors import InputError
from nibble.core.files import read_json
from nibble.policy.base.prefixes import INSIDE, OUTSIDE, PREFIXES, TEXT_ONLY, Prefix
from nibble.policy.models.anatomy import Anatomy, remembered_anatomy
from nibble.policy.models.family import Config, Family
from nibble.policy.models.registry import FAMILIES, family_of
from nibble.policy.quant.quantization_config import Scheme, read_scheme

_PUBLISHED_OUTSIDE = ("gemma3", "mistral3", "kimi_k25")
_MTP = re.compile(r"(model\.|language_model\.)*mtp\.")


@dataclass(frozen=True)
class Description:
    name: str
    """As the user gave it."""
    config: Config
    """The language model's config, cut to the layers that are kept, and without its quantization."""
    whole_config: Config
    """The same, with all its layers."""
    stored_config: Config
    """All of config.json but its quantization. A server picks its model by these `architectures`."""
    scheme: Scheme
    prefix: Prefix
    """Of the language model's stored names. Until the weights are seen, it is the one that the model's makers use."""

    @property
    def family(self) -> Family:
        return family_of(self.config["model_type"])

    @property
    def has_tower(self) -> bool:
        """Whether the language model is a part of a larger one, with its config under `text_config`."""
        return self.stored_config["model_type"] in self.family.wrappers

    @property
    def is_truncated(self) -> bool:
        return self.config["num_hidden_layers"] < self.whole_config["num_hidden_layers"]

    def anatomy(self) -> Anatomy:
        """It refuses the options that nibble cannot train."""
        return remembered_anatomy(self.config, self.name)

    def fewest_layers(self, at_least: int) -> int:
        """The first that have every kind of mixer, and after which the family can end."""
        kinds = [(mixer.kind, mixer.window) for mixer in self.anatomy().mixers]
        for count in range(max(at_least, 1 + max(map(kinds.index, kinds))), len(kinds)):
            with suppress(InputError):
                return self.family.first_layers(self.config, count)["num_hidden_layers"]
        return len(kinds)

    def stored_name(self, name: str, expert: int | None = None) -> str:
        """From a name in transformers' text-only model, or from that of a stack and one of its experts."""
        return self.prefix.stored(
            self.family.published(name) if expert is None else self.family.expert_name(name, expert)
        )

    def aliases(self, name: str) -> set[str]:
        """All that a quantizer may have called a module: some list names in memory, and some those in the files."""
        prefixes = PREFIXES if self.has_tower or self.prefix != TEXT_ONLY else [TEXT_ONLY]
        return {prefix.stored(own) for prefix in prefixes for own in (name, self.family.published(name))}

    def is_in_tower(self, stored_name: str) -> bool:
        """Whether it belongs to what sees images or hears sound."""
        is_language = stored_name.startswith((self.prefix.model, self.prefix.stored("lm_head."), "lm_head."))
        return self.prefix != TEXT_ONLY and not (is_language or _MTP.match(stored_name))

    def is_in_model(self, stored_name: str) -> bool:
        return not (self.is_in_tower(stored_name) or _MTP.match(stored_name))

    def config_file(self, changes: Config) -> Config:
        """The config.json of a copy. It has none of the repository's code, so it names transformers' own model."""
        config = self.family.serving.keys | self.config | {"model_type": self.family.model_type} | changes
        if self.has_tower:
            config = self.stored_config | changes | {"text_config": _without_code(config)}
        return _without_code(config)


def _without_code(config: Config) -> Config:
    return {key: value for key, value in config.items() if key != "auto_map"}


def read_description(name: str, folder: Path, layers: int | None = None) -> Description:
    path = folder / "config.json"
    config = stored = read_json(path)
    quantization, prefix = stored.pop("quantization_config", None), TEXT_ONLY
    if wrapped := [family for family in FAMILIES.values() if stored.get("model_type") in family.wrappers]:
        if not isinstance(text := stored.get("text_config"), dict):
            raise InputError(f"{path} gives no text_config: restore the file")
        inner = text.pop("quantization_config", None)
        quantization, prefix = quantization or inner, OUTSIDE if stored["model_type"] in _PUBLISHED_OUTSIDE else INSIDE
        config = {"model_type": wrapped[0].model_type} | text
        if (is_tied := stored.get("tie_word_embeddings")) is not None:  # The head belongs to the outer model.
            config["tie_word_embeddings"] = is_tied
    family = family_of(config.get("model_type"), name)
    if wrapped and family not in wrapped:
        known = " or ".join(one.model_type for one in wrapped)
        raise InputError(
            f"{name} holds a {family.model_type} model, and nibble reads a {known} there: use another base"
        )
    for key in ("num_hidden_layers",) if wrapped else ("num_hidden_layers", "vocab_size"):
        if not isinstance(config.get(key), int):
            raise InputError(f"{path} gives no {key}: restore the file")
    if layers and layers > config["num_hidden_layers"]:
        raise InputError(f"model.layers is {layers}, but {name} has {config['num_hidden_layers']}: lower it")
    kept = family.first_layers(config, layers or config["num_hidden_layers"])
    return Description(name, kept, config, stored, read_scheme(name, folder, quantization), prefix)
