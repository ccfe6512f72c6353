"""Reading a data set of the hub's, or a folder. `datasets` finds its files and splits, and fetches them."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets

from nibble.core.errors import InputError
from nibble.core.progress import stderr
from nibble.core.tables.arrow import BATCH_ROWS, read_batches
from nibble.core.tables.formats import Entry, read_file
from nibble.core.tables.sources import title_of

_SAVED = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of them.


def read_data_set(options: Mapping[str, Any]) -> Iterator[Entry]:
    name, options = title_of(options), dict(options)
    split, is_on_hub = options.pop("split", None), "revision" in options
    read_as_files = ("json", "csv") if is_on_hub else ("json", "csv", "parquet")  # The hub's cache serves offline.
    with _explained(name), _quiet(shows_progress=is_on_hub and stderr.is_terminal):
        if any(os.path.isfile(f"{options['path']}/{file}") for file in _SAVED):
            saved = datasets.load_from_disk(options["path"])
            splits = saved if isinstance(saved, dict) else {str(saved.split or "train").partition("[")[0]: saved}
        elif (builder := datasets.load_dataset_builder(**options)).name in read_as_files:
            yield from _read_files(builder, split, name)
            return
        else:
            builder.download_and_prepare()
            splits = builder.as_dataset()
        for key, start, end in _spans(split, splits, lambda key: len(splits[key]), name):
            yield from read_batches(splits[key].select(range(start, end)).with_format("arrow").iter(BATCH_ROWS), name)


def _read_files(builder: Any, split: str | None, name: str) -> Iterator[Entry]:
    config = builder.config
    delimiter = config.sep if builder.name == "csv" and config.sep != "," else None

    def rows(key: str) -> Iterator[Entry]:
        for file in config.data_files[key]:
            path = Path(datasets.DownloadManager().download(file))
            entries = read_file(path, file, getattr(config, "field", None), delimiter, builder.name == "csv")
            yield from ((0, text) for _, text in entries)

    for key, start, end in _spans(split, config.data_files, lambda key: sum(1 for _ in rows(key)), name):
        yield from islice(rows(key), start, end)


def _spans(
    split: str | None, splits: Collection[str], count: Callable[[str], int], name: str
) -> Iterator[tuple[str, int, int]]:
    """`split` may join and slice them, as in `train[:10%]+test`."""
    names = [str(key) for key in splits]
    asked = str(split or (names[0] if len(names) == 1 else ""))
    if not {*(named := re.findall(r"(?:^|\+)\s*([\w.]*)", asked))} <= {*names}:
        raise InputError(f"the data set {name} has the splits {', '.join(names)}: name one as its split")
    for span in datasets.ReadInstruction.from_spec(asked).to_absolute({key: count(key) for key in named}):
        yield span.splitname, span.from_, span.to


@contextmanager
def _quiet(shows_progress: bool) -> Iterator[None]:
    """`datasets` reports each load to a counter on the web, even of a local file, and asks another server for types."""
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False, USE_PARQUET_EXPORT=False))
        if not (shows_progress or datasets.are_progress_bars_disabled()):
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # `datasets` raises errors of several unrelated families.
        cause = error.__cause__ or error
        is_offline = isinstance(error, ConnectionError)
        mend = "check the network, or download it and name its folder" if is_offline else "check its keys and its files"
        raise InputError(f"cannot load the data set {name} ({type(cause).__name__}: {cause}): {mend}") from error
