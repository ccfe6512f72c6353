"""Which of a base's tokens frame its turns."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nibble.core.turns import assistant, system_turn, user
from nibble.policy.chat.base_files import configured_ends
from nibble.policy.chat.rendering import Renderer

_OF_A_CALL = re.compile(r"tool.(call|sep)|arg_(key|value)")  # Tags that the model writes inside a reply.


def find_markers(tokenizer: Any, renderer: Renderer, sources: str, listed: Sequence[int]) -> dict[str, int]:
    """The special tokens, and those other added tokens that the templates use and that are no ordinary words."""
    turns = [user("."), assistant("."), user(".")]
    # Some templates build a role's marker from pieces.
    used = sources + renderer.attempt(turns) + renderer.attempt([*system_turn("."), *turns])

    def frames(text: str) -> bool:
        is_used = text in used and re.search(r"[<\[|\uff5c/].*\w", text)
        return bool(is_used) or text in (tokenizer.chat_control_tokens or ())

    return {
        token.content: number
        for number, token in tokenizer.added_tokens_decoder.items()
        if token.special or number in listed or (frames(token.content) and not _OF_A_CALL.search(token.content))
    }


def listed_ends(folder: Path, tokenizer: Any) -> list[int]:
    """The end tokens that the tokenizer and the base's configs name. Some leave out the template's own."""
    return [end for end in (tokenizer.eos_token_id, *configured_ends(folder)) if end is not None]
