"""Writing a folder that appears whole or not at all, and going on with it after an interruption."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from nibble.core.errors import CheckFailed, InputError
from nibble.core.files import flush_to_disk, read_versioned, write_versioned
from nibble.core.progress import log

_RECORD, _RECORD_VERSION = "nibble.json", 1


def write_folder(destination: Path, job: dict[str, Any], fill: Callable[[Path], None]) -> None:
    """`fill` gets a hidden draft, with whatever it left there in an earlier try at the same `job`.

    Of several processes with one job, the first does it and the others wait.
    """
    destination = destination.expanduser().resolve()
    if _is_done(destination, job):
        return
    draft = destination.with_name(f".{destination.name}.partial")
    with _locked(draft):
        try:
            if _is_done(destination, job):
                return
            draft.mkdir(exist_ok=True)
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
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.name != _RECORD}


def _read_record(folder: Path) -> dict[str, Any]:
    with suppress(InputError):
        return read_versioned(folder / _RECORD, _RECORD_VERSION)
    return {}


def _keep_only_work_on(job: dict[str, Any], draft: Path) -> None:
    if _read_record(draft).get("job") == job:
        log.info(f"going on with {draft}")
        return
    for path in draft.iterdir():
        path.unlink()
    write_versioned(draft / _RECORD, _RECORD_VERSION, {"job": job, "sizes": {}})


@contextmanager
def _locked(draft: Path) -> Iterator[None]:
    lock = FileLock(path := draft.with_suffix(".lock"))
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        log.info(f"waiting for the process that is writing {draft}")
        lock.acquire()
    except OSError as error:
        raise InputError(f"cannot write in {draft.parent} ({error}): choose another place") from None
    try:
        yield
    finally:
        if not draft.exists():  # While there is work to go on with, every process must lock the same file.
            path.unlink(missing_ok=True)
        lock.release()
