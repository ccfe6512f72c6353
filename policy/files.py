"""Reading stored JSON and safetensors, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from policy.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} ({error}): restore the file, or name another folder") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object: restore the file, or name another folder")
    return content


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """The JSON file that describes one of nibble's own formats, without its version."""
    content = read_json(path)
    if (found := content.pop("format_version", None)) != version:
        raise InputError(f"{path} has format version {found}, and this nibble reads {version}: upgrade nibble")
    return content


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": version, **content}, indent=2) + "\n")


def open_tensors(path: Path, framework: str = "pt") -> Any:
    try:
        return safe_open(path, framework)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is not a whole safetensors file ({error}): copy or download it again") from None


def read_tensors(path: Path) -> dict[str, Any]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}
