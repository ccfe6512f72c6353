"""Making a stored string fit to show."""

import re

from nibble.rl.recipe.masking import hidden
from nibble.rl.store.episode_lines import shortened

MAX_CHARACTERS = 3000
# Controls, marks that reorder the text around them, and lone surrogates, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, is_whole: bool = False) -> str:
    text = hidden(text) if is_whole else shortened(hidden(text), MAX_CHARACTERS)
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
