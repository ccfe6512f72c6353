"""The forms that a row of SFT data may have. A key that would change its meaning is honoured or refused."""

import hashlib
import json
import reprlib
from typing import Any

from nibble.core.jsonl import BadRow, token_ids
from nibble.core.messages import Ids, Sample
from nibble.core.turns import SURROGATE, BadMessage
from nibble.policy.chat.conversations import Conversation
from nibble.rl.data.sft_turns import tools_of, turns_of

FORMAT_VERSION = 1
_NO_LOSS = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_REFUSED = {
    **dict.fromkeys(("image", "images", "video", "videos", "audio", "audios"), "train on text alone"),
    **dict.fromkeys(("pixel_values", "cu_seqlens", "shift_labels"), "give one sequence of text a row, with labels"),
}
_REFUSED_WITH_IDS = dict.fromkeys(("tools", "functions"), "remove it, or give messages in place of input_ids")
_REFUSED_WITH_TEXT = {
    **dict.fromkeys((*_MASKS, "position_ids", "seq_lengths"), "remove it, or give the input_ids that it belongs to"),
    "chat_template": "remove it, and name the template's file in chat.template",
    "reasoning_content": "put it in the reply's message",
}


def parse_row(row: dict[str, Any], vocabulary: int) -> Sample | Conversation:
    nulls = [key for key, value in row.items() if value is None]  # A table fills its gaps with them.
    row = {key: value for key, value in row.items() if value is not None}
    if row.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise BadRow(f"its format_version is not {FORMAT_VERSION}: upgrade nibble, or remove that key")
    for key, mend in (_REFUSED | (_REFUSED_WITH_IDS if "input_ids" in row else _REFUSED_WITH_TEXT)).items():
        if row.get(key):
            raise BadRow(f"its {key} would be ignored: {mend}")
    mask = row.get("attention_mask")
    if isinstance(mask, list) and mask.count(1) < len(mask):
        raise BadRow("its attention_mask would be ignored: remove any padding")
    for key in ("weight", "sample_weight", "loss_weight"):
        if isinstance(row.get(key), int | float | list) and row[key] != 1:
            raise BadRow(f"its {key} would be ignored, as every row weighs the same: remove that key, or the row")
    if row.get("label") is False:
        raise BadRow("its label of false marks a reply to avoid, and SFT would teach it: remove the row, or that key")
    try:
        return _sample_of(token_ids(row, vocabulary), row) if "input_ids" in row else _conversation_of(row, nulls)
    except BadMessage as error:
        raise BadRow(str(error)) from None


def content_key(content: Sample | Conversation) -> str:
    """A short hash of what a row says, whatever its form. Runs store these, so it must never change."""
    said: Any
    if isinstance(content, Sample):
        said = content.ids
    else:
        turns = [(turn["role"], turn["content"], turn.get("reasoning_content", "")) for turn in content.messages]
        calls = [[call["function"] for call in turn.get("tool_calls", ())] for turn in content.messages]
        said = [turns, list(content.documents), *([calls, content.tools] if content.tools or any(calls) else [])]
    return hashlib.blake2b(json.dumps(said, sort_keys=True).encode(), digest_size=8).hexdigest()


def _sample_of(ids: Ids, row: dict[str, Any]) -> Sample:
    for key, whole in (("position_ids", list(range(len(ids)))), ("seq_lengths", [len(ids)])):
        if row.get(key) not in (None, whole):
            raise BadRow(
                f"its {key} are not those of one whole sequence: unpack it into rows, as nibble does the packing"
            )
    masks = {key: row[key] for key in _MASKS if row.get(key) is not None}
    for key, mask in masks.items():
        if not isinstance(mask, list) or len(mask) != len(ids) or any(flag not in (0, 1) for flag in mask):
            raise BadRow(f"{key} must be a list as long as input_ids ({len(ids)}), with 1 for a loss and 0 for none")
    labels = list(ids) if masks and row.get("labels") is None else row.get("labels")
    if not isinstance(labels, list) or len(labels) != len(ids):
        raise BadRow(f"labels must be a list as long as input_ids ({len(ids)}), with {_NO_LOSS} where there is no loss")
    for at, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if type(label) is not int:
            raise BadRow(f"labels[{at}] is {reprlib.repr(label)}: write a whole number, the token's id or {_NO_LOSS}")
        if label not in (token, _NO_LOSS):
            raise BadRow(f"labels[{at}] is {label}, not {token} or {_NO_LOSS}: align labels with input_ids, unshifted")
    targets = [at for at in range(1, len(ids)) if labels[at] != _NO_LOSS]
    for mask in masks.values():
        targets = [at for at in targets if mask[at]]
    return Sample(ids, tuple(targets))


def _conversation_of(row: dict[str, Any], nulls: list[str]) -> Conversation:
    if (messages := turns_of(row)) is None:
        raise BadRow(
            f"its keys are {reprlib.repr(list(row))}{f', with null for {reprlib.repr(nulls)}' if nulls else ''}: give "
            "messages, conversations, prompt and completion, instruction and output, or input_ids and labels"
        )
    is_pair = "messages" not in row and "prompt" in row and "completion" in row
    for key in ("system",) if is_pair else ("system", "completion"):
        if row.get(key) and all(message["content"] != row[key] for message in messages):
            raise BadRow(f"its {key} would be ignored: write every turn in messages")
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    if not messages:
        raise BadRow("no token carries a loss: add a reply, or remove the row")

    options, documents = _nested(row, "chat_template_kwargs", dict), _nested(row, "documents", list)
    if isinstance(row.get("enable_thinking"), bool):
        options = {"enable_thinking": row["enable_thinking"]} | options
    options = {name: value for name, value in options.items() if value is not None}  # Tables fill gaps with null.
    if not all(isinstance(document, dict) for document in documents):
        raise BadRow('documents must be a list of objects, such as {"title": "...", "text": "..."}')
    if not isinstance(row.get("keep_history"), bool | None):
        raise BadRow(f"keep_history is {reprlib.repr(row['keep_history'])}: write true or false")
    keeps = bool(row.get("keep_history", "format_version" in row))  # `nibble demos` writes that, and episodes keep it.
    if (tools := tools_of(row)) and "tools" in options:
        raise BadRow("it has tools both in chat_template_kwargs and beside it: keep one")
    return Conversation(messages, options, documents, keeps, is_pair and isinstance(row["prompt"], str), tools)


def _nested[Kind: (dict[str, Any], list[Any])](row: dict[str, Any], key: str, kind: type[Kind]) -> Kind:
    value = row.get(key) or kind()
    if not isinstance(value, kind) or (value and SURROGATE.search(json.dumps(value, ensure_ascii=False))):
        raise BadRow(f"{key} must be {'an object' if kind is dict else 'a list'}, with text in valid Unicode")
    return value
