"""The prompts of the start-up checks: an engine samples a few replies to them, which the trainer will score."""

from dataclasses import dataclass

from nibble.core.messages import Ids, Sample
from nibble.core.seeds import derive_seed
from nibble.policy.chat.template import ChatTemplate, user

REPLY_TOKENS = 12
_OPENINGS = ("Once", "The", "In", "We")


@dataclass(frozen=True)
class ProbePrompts:
    openings: list[Ids]
    """A word each, so that nearly all that a reply attends to was decoded."""
    short: list[Ids]
    """A plain question in the model's chat template. With its reply, it leaves sparse attention nothing to drop."""
    long: list[Ids]
    """The same, with twice the keys that sparse attention keeps. Empty if the run never makes it choose."""


Probe = dict[str, list[Sample]]
"""By phase: the replies as they were decoded, and as they were read again. Rounding gives each its own routes."""


def probe_prompts(template: ChatTemplate, index_topk: int | None, token_budget: int | None) -> ProbePrompts:
    longest = max(token_budget - REPLY_TOKENS, 1) if token_budget else 2**31

    def question(lines: int, tokens: int) -> list[Ids]:
        facts = "".join(f"Crate {line} holds {derive_seed('crate', line) % 90 + 10} apples.\n" for line in range(lines))
        ids = template.opening([user(f"{facts}Repeat the first two lines.")]) or (0,)
        head = min(tokens, len(ids)) // 2  # What does not fit comes out of the middle, where the template has nothing.
        return len(_OPENINGS) * [ids[:head] + ids[head:][head - tokens :]]

    openings = [(template.encode(word, special_tokens=True) or (0,))[:longest] for word in _OPENINGS]
    long = question(index_topk // 2, min(2 * index_topk, longest)) if index_topk and longest > index_topk else []
    return ProbePrompts(openings, question(2, min(longest, max((index_topk or 2**31) - REPLY_TOKENS, 1))), long)
