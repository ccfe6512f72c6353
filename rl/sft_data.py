"""SFT's rows: reading them from JSONL, and dealing them into batches."""

import functools
import random
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from policy.files import read_json
from policy.jsonl import SURROGATE, BadRow, read_rows, token_ids
from policy.messages import Ids, Sample
from policy.seeds import derive_seed
from rollout.dialogue import Dialogue, Message, user

_NO_LOSS = -100


def read_sft_data(path: Path, base_folder: Path, token_budget: int) -> list[Sample]:
    vocabulary = read_json(base_folder / "config.json")["vocab_size"]
    dialogue = functools.cache(lambda: Dialogue(base_folder))  # Rows of ids need no tokenizer.

    def parse(row: dict[str, Any]) -> Sample:
        mask = row.get("attention_mask")
        if row.get("tools") or (isinstance(mask, list) and mask.count(1) < len(mask)):
            raise BadRow("tools and padding would be ignored: write the tools into the text, and remove any padding")
        if "input_ids" in row:
            sample = _from_ids(token_ids(row, vocabulary), row.get("labels"))
        else:
            messages = _messages_of(row)
            try:
                sample = _from_messages(messages, dialogue())
            except TemplateError as error:
                raise BadRow(f"the model's chat template refuses it ({error}): change its turns") from None
        if not sample.targets:
            raise BadRow("no token after the first carries a loss: add a label or a reply, or remove the row")
        if sample.targets[-1] > token_budget:
            raise BadRow(f"it needs {sample.targets[-1]} tokens, but trainer.token_budget is {token_budget}: raise it")
        return sample

    return read_rows(path, parse)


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
        messages = [user(row["prompt"]), {"role": "assistant", "content": row["completion"]}]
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
        for key in message.keys() - {"role", "content"}:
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
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "assistant":
            waiting.append(message)
            continue
        if waiting:
            ids += dialogue.follow_up(reply, waiting) if ids else dialogue.opening(waiting)
        if not (waiting and ids):
            raise BadRow("a reply has no prompt before it: add one")
        reply, waiting = dialogue.written_reply(message["content"]), []
        targets += range(len(ids), len(ids) + len(reply))
        ids += reply
    return Sample(ids, tuple(targets))
