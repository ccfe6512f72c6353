"""Which slots of the embedded engine's store hold which sequences. Sequences that begin alike share their slots."""

import bisect
from dataclasses import dataclass

import numpy as np

from nibble.policy.layers.cached import States

ID_BYTES = 4


@dataclass(frozen=True)
class Entry:
    slots: np.ndarray
    states: States
    """After its last token."""


class PrefixCache:
    """Ids are int32 bytes. A slot is free once no entry has it, and no request."""

    def __init__(self, is_recurrent: bool) -> None:
        """A recurrent model can go on only from the end of an entry, where its states are known."""
        self._is_recurrent = is_recurrent
        self._entries: dict[bytes, Entry] = {}  # The oldest first.
        self._sorted: list[bytes] = []
        self._readers = np.zeros(0, np.int32)
        self._free: list[int] = []

    @property
    def size(self) -> int:
        return len(self._readers)

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def find(self, ids: bytes) -> Entry:
        """Their longest known beginning."""
        if self._is_recurrent:
            known = max(filter(ids.startswith, self._sorted), key=len, default=b"")
            count = len(known) // ID_BYTES
        else:
            at = bisect.bisect(self._sorted, ids)
            neighbours = self._sorted[max(at - 1, 0) : at + 1]
            count, known = max(((_shared(ids, known), known) for known in neighbours), default=(0, b""))
        if not count:
            return Entry(np.zeros(0, np.int64), {})
        return Entry(self._entries[known].slots[:count], self._entries[known].states)

    def allocate(self, count: int, most: int) -> list[int]:
        """Slots for the caller to `release`. The store doubles, but no further than to `most`."""
        if (missing := count - len(self._free)) > 0:
            more = max(missing, min(self.size, most - self.size))
            self._free[:0] = range(self.size + more - 1, self.size - 1, -1)
            self._readers = np.pad(self._readers, (0, more))
        slots = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - count :]
        self._readers[slots] = 1
        return slots

    def hold(self, slots: np.ndarray) -> None:
        self._readers[slots] += 1

    def release(self, slots: np.ndarray) -> None:
        self._readers[slots] -= 1
        self._free += slots[self._readers[slots] == 0][::-1].tolist()

    def keep(self, ids: bytes, entry: Entry) -> None:
        """It replaces an entry that it makes needless."""
        self.hold(entry.slots)
        at = bisect.bisect(self._sorted, ids)
        if at and (ids == (before := self._sorted[at - 1]) or (ids.startswith(before) and not self._is_recurrent)):
            self._drop(before)
        self._entries[ids] = entry
        bisect.insort(self._sorted, ids)

    def trim(self, *, entries: float = np.inf, slots: float = np.inf) -> None:
        """Drop the oldest entries, until at most so many are left, and at most so many slots are in use."""
        while len(self._entries) > entries or (self._entries and self.used > slots):
            self._drop(next(iter(self._entries)))

    def _drop(self, ids: bytes) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, ids)]
        self.release(self._entries.pop(ids).slots)


def _shared(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // ID_BYTES
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count
