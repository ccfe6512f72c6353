"""Finding a base's files, and refusing one that nibble cannot read, without loading torch."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from policy.errors import InputError
from policy.files import read_json

TESTBED = "tiny-glm"
_TESTBED_FOLDER = "tiny-glm-1"
_FINGERPRINT_BYTES = 1 << 20


def locate_base(base: str) -> Path:
    """The folder of `model.base`, downloaded or made on first use."""
    if base == TESTBED:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble" / _TESTBED_FOLDER
        if not folder.exists():
            from policy.testbed import write_testbed

            write_testbed(folder)
    elif Path(base).is_dir():
        folder = Path(base)
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base):
        folder = _download(base)
    else:
        raise InputError(f"model.base is {base}, which is not a folder: name one, a hub id (owner/name), or {TESTBED}")
    _check_kind(base, read_json(folder / "config.json"))
    return folder


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
    files = [folder / name for name in sorted(names)]
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"{missing[0]} is missing: copy or download the base again")
    return files


def fingerprint(folder: Path) -> str:
    """Tells bases apart, wherever they lie, from both ends of each weight file."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb") as file:
            digest.update(file.read(_FINGERPRINT_BYTES))
            file.seek(max(0, path.stat().st_size - _FINGERPRINT_BYTES))
            digest.update(file.read())
    return digest.hexdigest()


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        config = Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # The hub's client raises errors of several unrelated families.
        raise InputError(
            f"model.base is {repository}, which is not a folder, and the hub did not give it "
            f"({type(error).__name__}): check the name, the network, and `hf auth login`"
        ) from error
    _check_kind(repository, read_json(config))  # Before hundreds of gigabytes, not after.
    return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))


def _check_kind(base: str, config: dict[str, Any]) -> None:
    if (kind := config.get("model_type")) != "glm_moe_dsa":
        raise InputError(f"{base} is a {kind} model: use one of GLM-5.2's architecture (glm_moe_dsa)")
    quantization = config.get("quantization_config") or {}
    method, algorithm = quantization.get("quant_method", "no quantization"), quantization.get("quant_algo", "")
    if (method, algorithm) != ("modelopt", "NVFP4"):
        found = f"{method} {algorithm}".strip()
        raise InputError(f"{base} is stored with {found}: use a checkpoint with ModelOpt's NVFP4 routed experts")
