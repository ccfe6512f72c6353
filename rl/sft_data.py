"""SFT's rows: reading them from JSONL, holding some out, and dealing them into batches."""

import functools
import random
import reprlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policy.errors import InputError
from policy.files import read_json
from policy.jsonl import SURROGATE, BadRow, read_rows, token_ids
from policy.messages import Ids, Sample
from policy.seeds import derive_seed
from rollout.dialogue import Dialogue, Message, TemplateRefusal, assistant, system_turn, user
from rollout.settings import ChatSettings

FORMAT_VERSION = 1
_NO_LOSS = -100
_USUAL_SHARE, _USUAL_MOST = 0.05, 500


@dataclass(frozen=True)
class SftData:
    training: Sequence[Sample] = ()
    validation: Sequence[Sample] = ()


def read_sft_data(
    path: Path, base_folder: Path, token_budget: int, chat: ChatSettings | None = None, validation: float | None = None
) -> SftData:
    vocabulary = read_json(base_folder / "config.json")["vocab_size"]
    dialogue = functools.cache(lambda: Dialogue(base_folder, chat))  # Rows of ids need no tokenizer.
    is_all_text = True

    def parse(row: dict[str, Any]) -> Sample:
        nonlocal is_all_text
        if row.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise BadRow(f"its format_version is not {FORMAT_VERSION}: upgrade nibble, or remove that key")
        mask = row.get("attention_mask")
        if row.get("tools") or (isinstance(mask, list) and mask.count(1) < len(mask)):
            raise BadRow("tools and padding would be ignored: write the tools into the text, and remove any padding")
        if "input_ids" in row:
            sample = _from_ids(token_ids(row, vocabulary), row.get("labels"))
            is_all_text = False
        else:
            messages = _messages_of(row)
            try:
                sample = _from_messages(messages, dialogue())
            except TemplateRefusal as error:
                raise BadRow(str(error)) from None
        if not sample.targets:
            raise BadRow("no token after the first carries a loss: add a label or a reply, or remove the row")
        if sample.targets[-1] > token_budget:
            raise BadRow(f"it needs {sample.targets[-1]} tokens, but trainer.token_budget is {token_budget}: raise it")
        return sample

    samples = read_rows(path, parse)
    if validation is None:
        return _split(samples, min(int(_USUAL_SHARE * len(samples)), _USUAL_MOST) if is_all_text else 0)
    data = _split(samples, round(validation * len(samples)))
    if validation and not (data.training and data.validation):
        raise InputError(
            f"{path} has too few different rows to hold out {validation:g} of them: add rows, or set sft.validation=0"
        )
    return data


def _split(samples: Sequence[Sample], most: int) -> SftData:
    """Equal rows stay together. The choice depends on what the rows hold, so runs with other seeds can be compared."""
    counts = Counter(sample.ids for sample in samples) if most else {}
    held_out = set()
    for ids in sorted(counts, key=lambda ids: derive_seed("validation", *ids)):
        if counts[ids] <= most:
            held_out.add(ids)
            most -= counts[ids]
    return SftData([s for s in samples if s.ids not in held_out], [s for s in samples if s.ids in held_out])


def sft_batch(samples: Sequence[Sample], batch_size: int, seed: int, step: int) -> list[Sample]:
    """Each epoch has its own order. A batch depends on the step alone, so a resume needs no data position."""
    size = min(batch_size, len(samples))
    places = (divmod(place, len(samples)) for place in range((step - 1) * size, step * size))
    return [samples[_epoch_order(len(samples), seed, epoch)[index]] for epoch, index in places]


@functools.lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "sft", epoch)).sample(range(count), count)


def _from_ids(ids: Ids, labels: Any) -> Sample:
    if not isinstance(labels, list) or len(labels) != len(ids):
        raise BadRow(f"labels must be a list as long as input_ids ({len(ids)}), with {_NO_LOSS} where there is no loss")
    for at, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if type(label) is not int:
            raise BadRow(f"labels[{at}] is {reprlib.repr(label)}: write a whole number, the token's id or {_NO_LOSS}")
        if label not in (token, _NO_LOSS):
            raise BadRow(f"labels[{at}] is {label}, not {token} or {_NO_LOSS}: align labels with input_ids, unshifted")
    return Sample(ids, tuple(at for at in range(1, len(ids)) if labels[at] != _NO_LOSS))


def _messages_of(row: dict[str, Any]) -> list[Message]:
    if "messages" in row:
        messages = row["messages"]
    elif "prompt" in row and "completion" in row:
        messages = [user(row["prompt"]), assistant(row["completion"])]
    else:
        raise BadRow(
            f"its keys are {reprlib.repr(list(row))}: give messages, prompt and completion, or input_ids and labels"
        )
    if not isinstance(messages, list):
        raise BadRow("messages must be a list")
    for message in messages:
        if not isinstance(message, dict) or message.get("role") not in ("system", "user", "assistant"):
            found = reprlib.repr(message.get("role") if isinstance(message, dict) else message)
            raise BadRow(f"found {found}, but each message needs a role: system, user or assistant")
        if not isinstance(message.get("content"), str) or SURROGATE.search(message["content"]):
            raise BadRow(f"the {message['role']}'s turn is not plain text: write it as one string of valid Unicode")
        weighs = {"weight"} if message["role"] == "assistant" else set()
        if weighs and message.get("weight") not in (None, 0, 1):
            raise BadRow(f"a reply's weight is {reprlib.repr(message['weight'])}: write 1, or 0 for no loss")
        for key in message.keys() - {"role", "content", *weighs}:
            if message[key] not in (None, "", []):
                raise BadRow(f"a message's {key} would be ignored: keep only role and content")
    for key in ("system", "completion"):
        if row.get(key) and all(message["content"] != row[key] for message in messages):
            raise BadRow(f"its {key} would be ignored: write every turn in messages")
    return messages


def _from_messages(messages: list[Message], dialogue: Dialogue) -> Sample:
    """The ids are those that an episode with the same turns would have, and only replies carry a loss."""
    ids: Ids = ()
    reply: Ids = ()
    targets: list[int] = []
    waiting = [] if messages and messages[0]["role"] == "system" else system_turn(dialogue.system)
    for message in messages:
        if message["role"] != "assistant":
            waiting.append(message)
            continue
        if waiting:
            ids += dialogue.follow_up(reply, waiting) if ids else dialogue.opening(waiting)
        if not (waiting and ids):
            raise BadRow("a reply has no prompt before it: add one")
        reply, waiting = dialogue.written_reply(message["content"]), []
        if message.get("weight") != 0:
            targets += range(len(ids), len(ids) + len(reply))
        ids += reply
    return Sample(ids, tuple(targets))
