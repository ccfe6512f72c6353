"""Which rows a run holds out if it began before runs stored that. It chose them by their ids, as it then made them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from nibble.core.messages import Ids
from nibble.core.seeds import derive_seed
from nibble.core.tables import Source, Table, open_table
from nibble.policy.chat.base_files import vocabulary_size
from nibble.policy.chat.conversations import Conversation
from nibble.policy.chat.markers import listed_ends
from nibble.policy.chat.rendering import Renderer, dated
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.chat.template import Message, assistant, system_turn, user
from nibble.policy.chat.tokenizer import load_tokenizer
from nibble.rl.data.sft_data import choose_held_out
from nibble.rl.data.sft_rows import content_key, parse_row

_MARK = "NIBBLE0REPLY0MARK"


def held_out_by_ids(
    source: Source | Table, base_folder: Path, chat: ChatSettings, validation: float | None
) -> frozenset[str]:
    """The content keys for `read_sft_data`. Where the template holds the date, `chat.date` must be the run's day."""
    vocabulary = vocabulary_size(base_folder)
    rows = list(open_table(source, rereads=False).each(lambda row: parse_row(row, vocabulary)))
    texts = [row for row in rows if isinstance(row, Conversation)]
    encoded = map(_old_encoder(base_folder, chat), (row.messages for row in texts)) if texts else iter(())
    ids = [next(encoded) if isinstance(row, Conversation) else row.ids for row in rows]
    chosen = choose_held_out(ids, lambda own: derive_seed("validation", *own), validation, len(texts) == len(rows))
    return frozenset(content_key(row) for row, own in zip(rows, ids, strict=True) if own in chosen)


def _old_encoder(folder: Path, chat: ChatSettings) -> Callable[[Sequence[Message]], Ids]:
    """Its faults are kept, since the choice depends on every id."""
    tokenizer = load_tokenizer(folder, chat.template_text())
    source = dated(tokenizer.get_chat_template(), chat.date) if tokenizer.chat_template else ""
    renderer = Renderer(tokenizer, source, {"enable_thinking": False} | chat.options)
    listed = listed_ends(folder, tokenizer)

    def encode(text: str, special_tokens: bool = False) -> Ids:
        return tuple(tokenizer.encode(text, add_special_tokens=special_tokens))

    def after_reply(turns: list[Message]) -> str:
        return renderer.attempt([user("."), assistant(_MARK), *turns]).partition(_MARK)[2]

    controls = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    first = encode(after_reply([user(".")]).lstrip())[:1]
    turn_end = first if {*first} <= {*controls, *listed} else ()

    def prompt(before: Ids, turns: list[Message]) -> Ids:
        if not source:
            return encode("".join(turn["content"] for turn in turns), special_tokens=not before)
        if not before:
            return encode(renderer.render(turns))
        ids = encode((text := after_reply(turns)).lstrip())
        return ids[1:] if before[-1:] == ids[:1] == turn_end else encode(text)

    def ids_of(messages: Sequence[Message]) -> Ids:
        ids: Ids = ()
        waiting = [] if messages[0]["role"] == "system" else system_turn(chat.system or "")
        for message in messages:
            if message["role"] == "assistant":
                ids += prompt(ids, waiting) + encode(message["content"]) + (*turn_end, *listed)[:1]
                waiting = []
            else:
                waiting.append(message)
        return ids

    return ids_of
