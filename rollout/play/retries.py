"""Doing again what lost its worker through no fault of its own."""

from collections.abc import Callable, Sequence

from nibble.core.user.failures import Failure

_TRIES = 3
"""In which nothing at all gets through."""


def until_not_lost[Job, Result](
    jobs: Sequence[Job],
    attempt: Callable[[Sequence[Job]], list[Result]],
    failure_of: Callable[[Result], Failure | None],
) -> list[Result]:
    def is_lost(result: Result) -> bool:
        return bool((failure := failure_of(result)) and failure.is_collateral)

    results, tries = attempt(jobs), _TRIES
    while tries and (lost := [at for at, result in enumerate(results) if is_lost(result)]):
        again = attempt([jobs[at] for at in lost])
        tries -= all(map(is_lost, again))
        for at, result in zip(lost, again, strict=True):
            results[at] = result
    return results
