"""Where a checkpoint with a vision tower keeps its language model."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Prefix:
    """What stored names have in place of `model.`, and before `lm_head`."""

    model: str = "model."
    head: str = ""

    def stored(self, name: str) -> str:
        return self.model + name.removeprefix("model.") if name.startswith("model.") else self.head + name


TEXT_ONLY, INSIDE, OUTSIDE = (
    Prefix(),
    Prefix("model.language_model."),
    Prefix("language_model.model.", "language_model."),
)
PREFIXES = (INSIDE, OUTSIDE, TEXT_ONLY)


def prefix_among(stored_names: Iterable[str]) -> Prefix | None:
    embeddings = [name for name in stored_names if name.endswith(".embed_tokens.weight")]
    return next((prefix for prefix in PREFIXES if prefix.stored("model.embed_tokens.weight") in embeddings), None)


def language_name(stored_name: str) -> str:
    """The name that a text-only checkpoint would store."""
    if stored_name.startswith(INSIDE.model):
        return "model." + stored_name.removeprefix(INSIDE.model)
    return stored_name.removeprefix(OUTSIDE.head)
