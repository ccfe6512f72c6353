"""The recipe's `chat` section."""

import datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from nibble.core.errors import InputError
from nibble.core.section import Section


class ChatSettings(Section):
    system: str | None = Field(default=None, min_length=1)
    """The system prompt. An environment's own follows it, and an SFT row's own replaces it."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template. `enable_thinking` is false unless it is set here."""
    date: datetime.date | None = Field(default=None, strict=False)
    """The day that a template takes for today, as 2026-01-31. null is the day on which the run began."""
    template: str | None = Field(default=None, min_length=1)
    """A Jinja file to use as the chat template. null is the base's own."""

    def template_text(self) -> str | None:
        if self.template is None:
            return None
        try:
            text = Path(self.template).expanduser().read_text(encoding="utf-8")
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read chat.template ({error}): name a Jinja file that every node has") from None
        if not text.strip():
            raise InputError(f"chat.template names {self.template}, which is empty: name a Jinja file")
        return text
