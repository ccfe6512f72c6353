"""The order in which training draws an environment's tasks: each once in an epoch, and each epoch shuffled anew."""

from dataclasses import dataclass, replace
from typing import Self

from nibble.core.seeds import derive_seed

ENV_SEED_LIMIT = 2**31  # Environments hand their seed to libraries that take no more.
_ROUNDS = 8


@dataclass(frozen=True)
class TaskOrder:
    """A run's place among its tasks."""

    seed: int
    count: int
    drawn: int = 0
    """Over all epochs."""

    @classmethod
    def following(cls, stored: Self | None, seed: int, task_count: int | None) -> Self | None:
        """Other tasks, or another seed, have another order, and so begin the next epoch."""
        if not task_count or task_count < 0:
            return None
        count = min(task_count, ENV_SEED_LIMIT)
        if stored and (stored.seed, stored.count) == (seed, count):
            return stored
        return cls(seed, count, -(-stored.drawn // stored.count) * count if stored else 0)

    @property
    def epochs(self) -> float:
        return self.drawn / self.count

    def after(self, draws: int) -> Self:
        return replace(self, drawn=self.drawn + draws)

    def reset_seed(self, ahead: int) -> int:
        """Of the draw that is this far ahead. Its remainder is the task, and its quotient changes with the epoch."""
        epoch, place = divmod(self.drawn + ahead, self.count)
        task = _shuffled(place, self.count, derive_seed(self.seed, "epoch", epoch))
        return task + self.count * ((derive_seed(self.seed, "task", task) + epoch) % (ENV_SEED_LIMIT // self.count))


def _shuffled(place: int, count: int, key: int) -> int:
    """A permutation of `range(count)` that needs no list, as a generator of tasks may declare a billion.

    A Feistel network permutes the numbers of an even count of bits, and is applied until one is in range.
    """
    bits = max((count.bit_length() + 1) // 2, 2)
    while True:
        left, right = divmod(place, 2**bits)
        for number in range(_ROUNDS):
            left, right = right, left ^ derive_seed(key, number, right) % 2**bits
        if (place := left * 2**bits + right) < count:
            return place
