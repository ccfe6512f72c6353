"""Logs and progress, on stderr."""

import logging
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import track

stderr = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

log = logging.getLogger("nibble")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def show_logs() -> None:
    if not log.handlers:
        log.addHandler(_ConsoleHandler())
        log.setLevel(logging.INFO)
        log.propagate = False


def with_progress[T](items: Sequence[T], description: str) -> Iterator[T]:
    """A bar on a terminal, and elsewhere a line for each item."""
    if stderr.is_terminal:
        yield from track(items, description, console=stderr)
        return
    for number, item in enumerate(items, 1):
        yield item
        log.info(f"{description} {number}/{len(items)}")
