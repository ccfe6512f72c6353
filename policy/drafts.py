"""Writing a folder that appears whole or not at all, and going on with it after an interruption."""

import fcntl
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError

from policy.errors import CheckFailed, InputError
from policy.files import flush_to_disk, read_versioned, write_versioned

_RECORD, _RECORD_VERSION, _LOCK = "nibble.json", 1, ".lock"

log = logging.getLogger("nibble")


def write_folder(destination: Path, job: dict[str, Any], fill: Callable[[Path], None]) -> None:
    """`fill` gets a hidden draft, with whatever it left there in an earlier try at the same `job`.

    Of several processes with one job, the first does it and the others wait.
    """
    destination = destination.expanduser().resolve()
    if _is_done(destination, job):
        return
    draft = destination.with_name(f".{destination.name}.partial")
    with _lock(draft):
        try:
            if _is_done(destination, job):
                shutil.rmtree(draft, ignore_errors=True)
                return
            _keep_only_work_on(job, draft)
            fill(draft)
            write_versioned(draft / _RECORD, _RECORD_VERSION, {"job": job, "sizes": _sizes(draft)})
            for path in [*draft.iterdir(), draft]:
                flush_to_disk(path)
            draft.rename(destination)
        except InputError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        except (OSError, SafetensorError) as error:
            raise CheckFailed(f"cannot write {draft} ({error}): mend that, and the same command goes on") from error
        (destination / _LOCK).unlink()


def _is_done(destination: Path, job: dict[str, Any]) -> bool:
    # Before the record is read, as another process may finish in between.
    is_taken = destination.exists() and (not destination.is_dir() or any(destination.iterdir()))
    record = _read_record(destination)
    if record.get("job") == job:
        if damaged := [name for name, _ in record["sizes"].items() - _sizes(destination).items()]:
            raise InputError(f"{destination / min(damaged)} has changed since it was written: name a new folder")
        return True
    if is_taken:
        raise InputError(f"{destination} already exists, and is left as it is: name a new folder")
    if destination.is_mount():
        raise InputError(f"{destination} is a mount point, so it cannot appear in one step: name a folder inside it")
    return False


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.name not in (_RECORD, _LOCK)}


def _read_record(folder: Path) -> dict[str, Any]:
    with suppress(InputError):
        return read_versioned(folder / _RECORD, _RECORD_VERSION)
    return {}


def _keep_only_work_on(job: dict[str, Any], draft: Path) -> None:
    if _read_record(draft).get("job") == job:
        log.info(f"going on with {draft}")
        return
    for path in draft.iterdir():
        if path.name != _LOCK:
            path.unlink()
    write_versioned(draft / _RECORD, _RECORD_VERSION, {"job": job, "sizes": {}})


def _lock(draft: Path) -> IO[str]:
    while True:
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                draft.mkdir()
            lock = (draft / _LOCK).open("w")
        except OSError as error:
            if error.filename == str(draft / _LOCK) and isinstance(error, FileNotFoundError) and not draft.is_symlink():
                continue  # Another process has just renamed or removed the draft.
            raise InputError(f"cannot write in {draft.parent} ({error}): choose another place") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info(f"waiting for the process that is writing {draft}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):  # That process has renamed or removed the draft.
            if os.path.samestat(os.fstat(lock.fileno()), (draft / _LOCK).stat()):
                return lock
        lock.close()
