"""Finding a checkpoint's files, and refusing one that nibble cannot read, without loading torch."""

import functools
import hashlib
import importlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from nibble.core.errors import InputError
from nibble.core.files import cache_folder, read_json
from nibble.policy.base.description import Description, read_description
from nibble.policy.base.prefixes import language_name, prefix_among
from nibble.policy.models.targets import target_of
from nibble.policy.names import layer_of
from nibble.policy.settings import TARGETS, Target
from nibble.policy.tensor_files import open_tensors

TESTBEDS = {"tiny-glm": "nibble.policy.base.testbed", "tiny-map": "nibble.policy.base.map_testbed"}
"""The built-in bases, and the module that writes each."""
INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_CONFIGS = ("config.json", "hf_quant_config.json")
_COMPANIONS = (
    *("generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("tiktoken.model", "tekken.json", "chat_template*", "*processor_config.json", "LICENSE*"),
)
_CODE = "*.py"
_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
_FINGERPRINT_PIECES, _FINGERPRINT_PIECE_BYTES = 64, 1 << 14


@dataclass(frozen=True)
class Source(Description):
    """A checkpoint, or its first layers."""

    folder: Path
    files: list[Path]
    """Those that hold the kept layers, or the rest of the language model."""
    tensor_names: frozenset[str]
    """As stored, those of the language model's kept layers."""

    @functools.cached_property
    def targets(self) -> tuple[Target, ...]:
        """The kinds of module that it has."""
        found = {target_of(name.rpartition(".")[0]) for name in self.anatomy().shapes}
        return tuple(target for target in TARGETS if target in found)

    def companions(self) -> list[Path]:
        """The tokenizer, the chat template and the like."""
        found = {path for pattern in _COMPANIONS for path in self.folder.glob(pattern)}
        return sorted(path for path in found if path.is_file() and not path.match(_CODE))

    def tower(self) -> dict[str, Path]:
        """The file of each tensor of a vision or audio tower. Only a copy of the checkpoint reads those."""
        if not (shard_of := _shards(self.folder)):
            with open_tensors(self.folder / _SINGLE_FILE, "numpy") as file:
                shard_of = dict.fromkeys(file.keys(), _SINGLE_FILE)
        return {name: self.folder / shard for name, shard in shard_of.items() if self.is_in_tower(name)}

    def fingerprint(self) -> str:
        """Tells bases apart, wherever they lie, from pieces spread over each weight file."""
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                last = max(0, path.stat().st_size - _FINGERPRINT_PIECE_BYTES)
                for piece in range(_FINGERPRINT_PIECES):
                    file.seek(last * piece // (_FINGERPRINT_PIECES - 1))
                    digest.update(file.read(_FINGERPRINT_PIECE_BYTES))
        return digest.hexdigest()

    def stamp(self) -> str:
        """Changes whenever a file is written, which a fingerprint can miss. It is the key to what is made from them."""
        paths = [*self.files, *self.companions()]
        stats = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        configs = [self.config, self.stored_config] if self.has_tower else [self.config]
        return hashlib.sha256(json.dumps([*configs, self.scheme.described, stats]).encode()).hexdigest()


def find_source(base: str, layers: int | None = None) -> Source:
    """A folder, a hub id or a testbed. Only the shards of the first `layers` are downloaded."""
    return open_source(base, _local_folder(base) or _download(base, layers), layers)


def find_description(base: str, layers: int | None = None) -> Description:
    """What a source's configs say. No other file is needed, or downloaded."""
    return read_description(base, _local_folder(base) or _fetch(base, *_CONFIGS), layers)


def find_tokenizer(base: str) -> Path:
    """A folder with the base's tokenizer and configs. No weights are downloaded."""
    return _local_folder(base) or _fetch(base, *_CONFIGS, *_COMPANIONS)


def pinned(base: str) -> str:
    """A hub id as `owner/name@commit`, which names the same files on every node and on every day."""
    if base in TESTBEDS or _local_folder(base) or is_commit(split_revision(base)[1]):
        return base
    commit = _fetch(base, *_CONFIGS).name
    return f"{split_revision(base)[0]}@{commit}" if is_commit(commit) else base


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def split_revision(base: str) -> tuple[str, str | None]:
    """Of `owner/name@revision`. A folder has none."""
    found = None if os.path.isdir(base) else re.fullmatch(rf"({_HUB_ID})@(.+)", base)
    return (found[1], found[2]) if found else (base, None)


def is_at_hand(source: Source, layers: int | None) -> bool:
    """Whether more of its layers can be had with no download."""
    files = _weight_files(source, source.folder, layers)
    return _local_folder(source.name) is not None or all((source.folder / file).exists() for file in files)


def _local_folder(base: str) -> Path | None:
    """None for a hub id."""
    if base in TESTBEDS:
        folder = cache_folder() / f"{base}-bf16"
        if not folder.exists():
            importlib.import_module(TESTBEDS[base]).write_testbed(folder)
        return folder
    if os.path.isdir(os.path.expanduser(base)):
        return Path(base).expanduser()
    if not re.fullmatch(_HUB_ID, split_revision(base)[0]):
        raise InputError(f"the base is {base}, which is not a folder: name one, a hub id (owner/name), or tiny-glm")
    return None


def open_source(name: str, folder: Path, layers: int | None = None) -> Source:
    description = _describe(name, folder, layers)
    files = [folder / file for file in _weight_files(description, folder, layers)]
    names: set[str] = set()
    for path in files:
        with open_tensors(path, "numpy") as file:
            if twice := names.intersection(file.keys()):
                raise InputError(f"{name} stores {min(twice)} twice, once in {path.name}: download it again")
            names.update(file.keys())
    description = replace(description, prefix=prefix_among(names) or description.prefix)
    everything = description.whole_config["num_hidden_layers"]
    skipped = {*range(description.config["num_hidden_layers"], everything), *_mtp_layers(description, names)}
    kept = frozenset(name for name in names if description.is_in_model(name) and _layer(name) not in skipped)
    return Source(**vars(description), folder=folder, files=files, tensor_names=kept)


def _describe(name: str, folder: Path, layers: int | None) -> Description:
    """With the prefix that the index shows."""
    description = read_description(name, folder, layers)
    return replace(description, prefix=prefix_among(_shards(folder)) or description.prefix)


def _layer(stored_name: str) -> int | None:
    return layer_of(language_name(stored_name))


def _shards(folder: Path) -> dict[str, str]:
    """The file of each tensor. Empty if there is only one."""
    if (folder / _SINGLE_FILE).exists() or not (folder / INDEX).exists():  # The order in which transformers looks.
        return {}
    shard_of = read_json(folder / INDEX).get("weight_map")
    if not (shard_of and isinstance(shard_of, dict)):
        raise InputError(f"{folder / INDEX} has no weight_map: restore the file")
    return {name: str(shard) for name, shard in shard_of.items()}


def _weight_files(description: Description, folder: Path, layers: int | None) -> list[str]:
    if not (shard_of := _shards(folder)):
        return [_SINGLE_FILE]
    needed = (name for name in shard_of if description.is_in_model(name))
    return sorted({shard_of[name] for name in needed if not layers or (_layer(name) or 0) < layers})


def _mtp_layers(description: Description, names: Iterable[str]) -> set[int]:
    first = description.whole_config["num_hidden_layers"]
    count = description.whole_config.get("num_nextn_predict_layers", description.family.mtp_layers) or 0
    marked = {_layer(name) or 0 for name in names if ".eh_proj." in name}  # Only an MTP layer has one.
    return {*range(first, first + count), *(layer for layer in marked if layer >= first)}


@functools.cache
def _download(repository: str, layers: int | None) -> Path:
    folder = _fetch(repository, *_CONFIGS, INDEX)
    description, shard_of = _describe(repository, folder, layers), _shards(folder)
    description.anatomy()  # Refuses an option before hundreds of gigabytes, not after.
    # A server opens every shard that the index names, and a copy of the first layers gets the tower too.
    others = {shard for name, shard in shard_of.items() if not layers or description.is_in_tower(name)}
    return _fetch(repository, *_COMPANIONS, *_weight_files(description, folder, layers), *others, revision=folder.name)


def _fetch(repository: str, *patterns: str, revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    name, asked = split_revision(repository)
    try:
        return Path(
            snapshot_download(name, revision=revision or asked, allow_patterns=list(patterns), ignore_patterns=_CODE)
        )
    except Exception as error:  # The hub's client raises errors of several unrelated families.
        raise InputError(
            f"the base {repository} is not a folder, and the hub did not give it "
            f"({type(error).__name__}): check the name, the network, the free disk, and `hf auth login`"
        ) from error
