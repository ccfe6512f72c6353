"""Stored JSON and checksums, with errors that name the file."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from nibble.core.errors import InputError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble"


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
    write_json(path, {"format_version": version, **content})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
