"""What a recipe may name as data: a file, a data set, or a list of them."""

import glob
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from nibble.core.errors import InputError

type OneSource = str | os.PathLike[str] | Mapping[str, Any]
type Source = OneSource | Sequence[OneSource]

IN_PACKAGE = "pkg://"
HOW_TO_NAME = "name a JSONL, JSON, Parquet or CSV file, a list of them, or a data set as {path: ..., split: ...}"
_FORMATS = ("json", "csv", "parquet")  # As a data set's `path`, with `data_files`.
_KEYS = ("path", "name", "split", "revision", "data_dir", "data_files", "field", "sep", "delimiter")


def listed(source: Any) -> list[str | dict[str, Any]]:
    """Its files and data sets."""
    return [_checked(one) for one in (source if isinstance(source, list | tuple) and source else [source])]


def located_source(source: Any, locate: Callable[[str], str]) -> Any:
    """With each path passed through `locate`, and each hub data set at a commit, so that all nodes read the same rows.

    What is no source is left for `open_table` to refuse.
    """
    if isinstance(source, list | tuple):
        return [located_source(one, locate) for one in source]
    if isinstance(source, str | os.PathLike) and (name := os.fspath(source)):
        return name if name.startswith(IN_PACKAGE) or "://" in name else locate(name)
    if not isinstance(source, Mapping):
        return source
    options = _checked(source)
    assert isinstance(options, dict)
    if options["path"] in _FORMATS:
        return options | {"data_files": _with_paths(options["data_files"], locate)}
    if os.path.isdir(os.path.expanduser(options["path"])):
        return options | {"path": locate(options["path"])}
    return options | {"revision": _commit_of(options)}


def file_of(name: str) -> Path:
    if not name.startswith(IN_PACKAGE):
        return Path(os.path.expanduser(name))
    package, _, inside = name.removeprefix(IN_PACKAGE).partition("/")
    try:
        return Path(str(resources.files(package) / inside))
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"cannot find {name} ({error}): write {IN_PACKAGE}installed.package/file.jsonl") from None


def local_files(data_set: Mapping[str, Any]) -> list[Path]:
    """All that a located data set could read on this machine."""
    patterns: list[str] = []
    if data_set["path"] in _FORMATS:
        _with_paths(data_set["data_files"], patterns.append)
    elif os.path.isdir(data_set["path"]):
        patterns.append(f"{glob.escape(data_set['path'])}/**")
    found = {name for pattern in patterns for name in glob.glob(pattern, recursive=True)}
    return [Path(name) for name in sorted(found) if os.path.isfile(name)]


def title_of(one: str | Mapping[str, Any]) -> str:
    if isinstance(one, str):
        return one
    details = [str(one[key]) for key in ("name", "data_dir", "data_files", "field", "split") if one.get(key)]
    return one["path"] + (f" ({', '.join(details)})" if details else "")


def _checked(one: Any) -> str | dict[str, Any]:
    if isinstance(one, str | os.PathLike) and (name := os.fspath(one)):
        return name
    if not (isinstance(one, Mapping) and isinstance(one.get("path"), str) and one["path"]):
        raise InputError(f"the data is {reprlib.repr(one)}: {HOW_TO_NAME}")
    if unknown := [key for key in one if key not in _KEYS]:
        raise InputError(f"the data set {one['path']} has the key {unknown[0]}: give only {', '.join(_KEYS)}")
    if os.path.isfile(os.path.expanduser(one["path"])):
        raise InputError(f"the data set {one['path']} is a file: write its name alone, with no `path:`")
    if one["path"] in _FORMATS and (not one.get("data_files") or one.get("data_dir")):
        raise InputError(f"the data set {one['path']} names only a format: give its paths in data_files, or its folder")
    return {key: value for key, value in one.items() if value is not None}


def _with_paths(data_files: Any, locate: Callable[[str], Any]) -> Any:
    if isinstance(data_files, Mapping):
        return {split: _with_paths(files, locate) for split, files in data_files.items()}
    if isinstance(data_files, list | tuple):
        return [_with_paths(file, locate) for file in data_files]
    return data_files if "://" in str(data_files) else locate(str(data_files))


def _commit_of(data_set: Mapping[str, Any]) -> str:
    from huggingface_hub import HfApi

    try:
        revision = str(data_set["revision"]) if "revision" in data_set else None
        return HfApi().resolve_revision(data_set["path"], repo_type="dataset", revision=revision).resolved
    except Exception as error:  # The hub's client raises errors of several unrelated families.
        raise InputError(
            f"the data set {data_set['path']} is not a folder, and the hub did not give it "
            f"({type(error).__name__}): check the name, the network, and `hf auth login`"
        ) from error
