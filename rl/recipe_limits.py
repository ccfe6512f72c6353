"""How large a recipe may be, so that a few lines of aliases or references cannot grow without bound."""

from dataclasses import dataclass

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
TOO_DEEP = f"the recipe passes its limit of {MAX_DEPTH} levels: nest less, and let nothing contain itself"


class Refused(BaseException):
    """Its words repeat no value. It is no `Exception`, as OmegaConf would catch that and reword it."""


@dataclass
class Allowance:
    limit: int
    unit: str
    spent: int = 0

    def spend(self, amount: int = 1) -> None:
        self.spent += amount
        if self.spent > self.limit:
            raise Refused(f"the recipe passes its limit of {self.limit:,} {self.unit}: move data to a file of its own")


class Size:
    """Counts keys and values as they are expanded."""

    def __init__(self) -> None:
        self._items = Allowance(10_000, "keys and values, with aliases and references expanded")
        self._characters = Allowance(MAX_BYTES, "characters, with aliases and references expanded")

    def add(self, value: object, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise Refused(TOO_DEEP)
        self._items.spend()
        self._characters.spend(len(value) if isinstance(value, str | bytes) else 0)
