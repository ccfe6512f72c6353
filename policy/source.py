"""Finding a checkpoint's files, and refusing one that nibble cannot read, without loading torch."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policy.architectures import ARCHITECTURES, Architecture
from policy.errors import InputError
from policy.files import open_tensors, read_json
from policy.names import layer_of, target_of
from policy.quantization_config import Scheme, read_scheme
from policy.settings import TARGETS, Target

TESTBED = "tiny-glm"
INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_CONFIGS = ("config.json", "hf_quant_config.json")
_COMPANIONS = (
    *("generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template*", "LICENSE*"),
)
_PER_LAYER_KEYS = ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern", "moe_layer_freq")
_FINGERPRINT_PIECES, _FINGERPRINT_PIECE_BYTES = 64, 1 << 14


@dataclass(frozen=True)
class Source:
    """A checkpoint, or its first layers."""

    name: str
    """As the user gave it."""
    folder: Path
    config: dict[str, Any]
    """config.json, cut to the layers that are kept, and without its quantization."""
    scheme: Scheme
    files: list[Path]
    tensor_names: frozenset[str]
    """Those of the kept layers."""
    is_truncated: bool

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.config["model_type"]]

    @functools.cached_property
    def targets(self) -> tuple[Target, ...]:
        """The kinds of module that it has."""
        found = {target_of(name.rpartition(".")[0]) for name in self.tensor_names}
        return tuple(target for target in TARGETS if target in found)

    def companions(self) -> list[Path]:
        """The tokenizer, the chat template and the like."""
        return sorted({path for pattern in _COMPANIONS for path in self.folder.glob(pattern) if path.is_file()})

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
        return hashlib.sha256(json.dumps([self.config, self.scheme.described, stats]).encode()).hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble"


def find_source(base: str, layers: int | None = None) -> Source:
    """A folder, a hub id or the testbed. Only the shards of the first `layers` are downloaded."""
    return open_source(base, _local_folder(base) or _download(base, layers), layers)


def find_config(base: str, layers: int | None = None) -> tuple[dict[str, Any], Scheme]:
    """A source's `config` and `scheme`. No other file is needed, or downloaded."""
    stored, scheme = _read_config(base, _local_folder(base) or _fetch(base, *_CONFIGS), layers)
    return _first_layers(stored, layers or stored["num_hidden_layers"]), scheme


def find_tokenizer(base: str) -> Path:
    """A folder with the base's tokenizer and configs. No weights are downloaded."""
    return _local_folder(base) or _fetch(base, *_CONFIGS, *_COMPANIONS)


def is_at_hand(source: Source, layers: int | None) -> bool:
    """Whether more of its layers can be had with no download."""
    files = _weight_files(source.folder, layers)
    return _local_folder(source.name) is not None or all((source.folder / file).exists() for file in files)


def _local_folder(base: str) -> Path | None:
    """None for a hub id."""
    if base == TESTBED:
        folder = cache_folder() / "tiny-glm-bf16"
        if not folder.exists():
            from policy.testbed import write_testbed

            write_testbed(folder)
        return folder
    if os.path.isdir(os.path.expanduser(base)):
        return Path(base).expanduser()
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base):
        raise InputError(f"the base is {base}, which is not a folder: name one, a hub id (owner/name), or {TESTBED}")
    return None


def open_source(name: str, folder: Path, layers: int | None = None) -> Source:
    stored, scheme = _read_config(name, folder, layers)
    count = layers or stored["num_hidden_layers"]
    files = [folder / file for file in _weight_files(folder, layers)]
    names: set[str] = set()
    for path in files:
        with open_tensors(path, "numpy") as file:
            if twice := names.intersection(file.keys()):
                raise InputError(f"{name} stores {min(twice)} twice, once in {path.name}: download it again")
            names.update(file.keys())
    skipped = {*range(count, stored["num_hidden_layers"]), *_mtp_layers(stored, names)}
    kept = frozenset(name for name in names if layer_of(name) not in skipped)
    return Source(name, folder, _first_layers(stored, count), scheme, files, kept, count < stored["num_hidden_layers"])


def _read_config(name: str, folder: Path, layers: int | None) -> tuple[dict[str, Any], Scheme]:
    config = read_json(folder / "config.json")
    if str(kind := config.get("model_type")) not in ARCHITECTURES:
        known = ", ".join(f"{architecture.title} ({key})" for key, architecture in ARCHITECTURES.items())
        raise InputError(f"{name} is a {kind} model: use one of these architectures: {known}")
    for key in ("num_hidden_layers", "vocab_size"):
        if not isinstance(config.get(key), int):
            raise InputError(f"{folder / 'config.json'} gives no {key}: restore the file")
    if layers and layers > config["num_hidden_layers"]:
        raise InputError(f"model.layers is {layers}, but {name} has {config['num_hidden_layers']}: lower it")
    return config, read_scheme(name, folder, config.pop("quantization_config", None))


def _weight_files(folder: Path, layers: int | None) -> list[str]:
    if (folder / _SINGLE_FILE).exists() or not (folder / INDEX).exists():  # The order in which transformers looks.
        return [_SINGLE_FILE]
    shard_of = read_json(folder / INDEX).get("weight_map")
    if not (shard_of and isinstance(shard_of, dict)):
        raise InputError(f"{folder / INDEX} has no weight_map: restore the file")
    return sorted({str(shard) for name, shard in shard_of.items() if not layers or (layer_of(name) or 0) < layers})


def _mtp_layers(config: dict[str, Any], names: Iterable[str]) -> set[int]:
    first = config["num_hidden_layers"]
    count = config.get("num_nextn_predict_layers", ARCHITECTURES[config["model_type"]].mtp_layers) or 0
    marked = {layer_of(name) or 0 for name in names if ".eh_proj." in name}  # Only an MTP layer has one.
    return {*range(first, first + count), *(layer for layer in marked if layer >= first)}


def _first_layers(config: dict[str, Any], count: int) -> dict[str, Any]:
    changes: dict[str, Any] = {"num_hidden_layers": count}
    changes |= {key: config[key][:count] for key in _PER_LAYER_KEYS if isinstance(config.get(key), list | str)}
    if config.get("mlp_only_layers"):
        changes["mlp_only_layers"] = [layer for layer in config["mlp_only_layers"] if layer < count]
    if config.get("num_nextn_predict_layers"):
        changes["num_nextn_predict_layers"] = 0
    return config | changes


@functools.cache
def _download(repository: str, layers: int | None) -> Path:
    folder = _fetch(repository, *_CONFIGS, INDEX)
    _read_config(repository, folder, layers)  # Before hundreds of gigabytes, not after.
    return _fetch(repository, *_COMPANIONS, *_weight_files(folder, layers), revision=folder.name)


def _fetch(repository: str, *patterns: str, revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's client raises errors of several unrelated families.
        raise InputError(
            f"the base {repository} is not a folder, and the hub did not give it "
            f"({type(error).__name__}): check the name, the network, the free disk, and `hf auth login`"
        ) from error
