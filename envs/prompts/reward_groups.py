"""Finding the replies on which a function of whole groups fails, so that the others are still scored together."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from nibble.core.transcripts import Score
from nibble.core.user.failures import Failure

Part = Score | Failure | None
"""What one function makes of one reply. None if it does not apply."""
AskAll = Callable[[Sequence[Sequence[int]]], list[list[Score | None] | Failure]]
"""Calls the function once for each subset of the replies, all at once."""


def scored_without_culprits(group: Sequence[int], ask_all: AskAll, may_retry: bool = True) -> list[Part]:
    (whole,) = ask_all([group])
    if not isinstance(whole, Failure):
        return list(whole)
    culprits = _culprits(group, ask_all) if len(group) > 1 and may_retry and not whole.is_collateral else None
    if culprits is None:
        return [whole] * len(group)
    # With no culprit, the fault may have been a passing one.
    rest = [at for at in group if at not in culprits]
    parts = iter(scored_without_culprits(rest, ask_all, may_retry=bool(culprits)) if rest else [])
    return [culprits.get(at) or next(parts) for at in group]


def _culprits(group: Sequence[int], ask_all: AskAll) -> dict[int, Failure]:
    alone = ask_all([[at] for at in group])
    failed = {at: result for at, result in zip(group, alone, strict=True) if isinstance(result, Failure)}
    # A function that divides by the group's best score, or by its spread, also raises on a sound reply that is alone.
    doubted = [at for at, failure in failed.items() if failure.kind == "raised"]
    sound: Sequence[int] = [at for at in group if at not in failed][:1]
    if not sound:
        pairs = list(pairwise(doubted))
        passed = (pair for pair, result in zip(pairs, ask_all(pairs), strict=True) if not isinstance(result, Failure))
        if not (sound := next(passed, ())):
            return failed
    doubted = [at for at in doubted if at not in sound]
    in_company = zip(doubted, ask_all([[at, *sound] for at in doubted]), strict=True)
    cleared = {*sound, *(at for at, result in in_company if not isinstance(result, Failure))}
    return {at: failure for at, failure in failed.items() if at not in cleared}
