"""SFT's data: reading its rows, holding some rows out, and dealing the rest into batches."""

import functools
import random
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.core.errors import InputError
from nibble.core.jsonl import BadRow
from nibble.core.messages import Sample
from nibble.core.seeds import derive_seed
from nibble.core.tables import Source, Table, open_table
from nibble.policy.chat.base_files import vocabulary_size
from nibble.policy.chat.conversations import Conversation, samples_of
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.chat.template import ChatTemplate, TemplateRefusal
from nibble.rl.data.sft_rows import content_key, parse_row

_USUAL_SHARE, _USUAL_MOST = 0.05, 500


@dataclass(frozen=True)
class SftData:
    training: Sequence[Sample] = ()
    validation: Sequence[Sample] = ()
    held_out: frozenset[str] = frozenset()
    """The content keys of the rows in `validation`."""
    prompts: frozenset[int] = frozenset()
    """The `hash` of each user's turn in `training`, stripped."""


def read_sft_data(
    source: Source | Table,
    base_folder: Path,
    token_budget: int,
    chat: ChatSettings | None = None,
    validation: float | None = None,
    held_out: Collection[str] | None = None,
) -> SftData:
    """With `held_out`, a stored run's content keys, those rows are held out whatever `validation` says."""
    vocabulary = vocabulary_size(base_folder)
    template = functools.cache(lambda: ChatTemplate(base_folder, chat))  # Rows of ids need no tokenizer.
    is_all_text = True

    prompts: dict[str, list[int]] = {}

    def parse(row: dict[str, Any]) -> tuple[str, list[Sample]]:
        nonlocal is_all_text
        content = parse_row(row, vocabulary)
        is_all_text &= isinstance(content, Conversation)
        try:
            samples = samples_of(content, template()) if isinstance(content, Conversation) else [content]
        except TemplateRefusal as error:
            raise BadRow(str(error)) from None
        if not all(sample.targets for sample in samples):
            raise BadRow("no token after the first carries a loss: add a label or a reply, or remove the row")
        if (longest := max(sample.targets[-1] for sample in samples)) > token_budget:
            raise BadRow(f"it needs {longest} tokens, but trainer.token_budget is {token_budget}: raise it")
        turns = content.messages if isinstance(content, Conversation) else ()
        prompts[key := content_key(content)] = [hash(one["content"].strip()) for one in turns if one["role"] == "user"]
        return key, samples

    table = open_table(source, rereads=False)
    rows = list(table.each(parse))
    keys = [key for key, _ in rows]
    if held_out is None:
        held_out = choose_held_out(keys, str, validation, is_all_text)  # A key is a hash, so it serves as a lot.
        if validation and not 0 < len(held_out) < len({*keys}):
            raise InputError(
                f"{table.name} has too few different rows to hold out {validation:g} of them: "
                "add rows, or set sft.validation=0"
            )
    chosen = frozenset(held_out).intersection(keys)
    if chosen.issuperset(keys):
        raise InputError(f"{table.name} has only rows that the stored run holds out: add rows, or use a new run_dir")
    return SftData(
        [sample for key, samples in rows if key not in chosen for sample in samples],
        [sample for key, samples in rows if key in chosen for sample in samples],
        chosen,
        frozenset(prompt for key in prompts.keys() - chosen for prompt in prompts[key]),
    )


def choose_held_out[Key: Hashable](
    keys: Sequence[Key], lot: Callable[[Key], Any], share: float | None, is_all_text: bool
) -> set[Key]:
    """The keys with the lowest lots. Equal rows stay together, and runs with other seeds can be compared."""
    usual = min(int(_USUAL_SHARE * len(keys)), _USUAL_MOST) if is_all_text else 0
    most = usual if share is None else round(share * len(keys))
    counts, chosen = Counter(keys if most else ()), set()
    for key in sorted(counts, key=lot):
        if counts[key] <= most:
            chosen.add(key)
            most -= counts[key]
    return chosen


def sft_batch(samples: Sequence[Sample], batch_size: int, seed: int, step: int) -> list[Sample]:
    """Each epoch has its own order. A batch depends on the step alone, so a resume needs no data position."""
    size = min(batch_size, len(samples))
    places = (divmod(place, len(samples)) for place in range((step - 1) * size, step * size))
    return [samples[_epoch_order(len(samples), seed, epoch)[index]] for epoch, index in places]


@functools.lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "sft", epoch)).sample(range(count), count)
