"""What the benchmarks share: contenders that take turns, and ratios with their spread."""

import multiprocessing
import os
import platform
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

OURS = "nibble"
THREADS = os.process_cpu_count() or 1

Figures = Mapping[str, Sequence[float]]
"""By contender, what each round cost: seconds, or bytes."""

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", WANDB_MODE="disabled")


def announce(title: str) -> None:
    info = Path("/proc/cpuinfo").read_text()
    named = re.search(r"model name\s*: (.*)", info)
    extension = next((name for name in ("amx_bf16", "avx512f", "avx2") if name in info), "no AVX2")
    print(f"\n{title}. {named[1] if named else platform.machine()}, {extension}, {THREADS} cores", flush=True)


def take_turns(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    check: Callable[[dict[str, Any]], None] = lambda results: None,
    prepare: Callable[[], None] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
    warms_up: bool = True,
) -> dict[str, list[float]]:
    """Seconds. `prepare` comes before each round, and `check` gets its results. One more round warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warms_up):
        prepare()
        results = {}
        for name, contender in contenders.items():
            start = clock()
            results[name] = contender()
            seconds[name].append(clock() - start)
        check(results)
    return {name: times[warms_up:] for name, times in seconds.items()}


def in_new_process[Result](function: Callable[..., Result], *args: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def require_close(what: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        sys.exit(f"{what}: they differ by {error:.2g}, where {tolerance:g} is allowed")


class Scores:
    """Prints each case, and remembers a miss."""

    def __init__(self) -> None:
        self.all_met = True

    def faster(self, case: str, figures: Figures, peer: str, at_least: float | None = None) -> None:
        """The peer's cost over ours. Of the contenders whose names begin with `peer`, the best counts."""
        name = _best(figures, peer)
        ratio, text = _ratio(figures[name], figures[OURS])
        self._print(f"{case}: {text} as fast as {name}", figures, name, at_least, ratio >= (at_least or 0))

    def costs(self, case: str, figures: Figures, peer: str, at_most: float | None = None, unit: str = "s") -> None:
        """Our cost over the peer's."""
        name = _best(figures, peer)
        ratio, text = _ratio(figures[OURS], figures[name])
        line = f"{case}: {text} the {'time' if unit == 's' else 'memory'} of {name}"
        self._print(line, figures, name, at_most, ratio <= (at_most or ratio), unit)

    def judge(self, line: str, is_met: bool) -> None:
        self.all_met &= is_met
        print(f"{line}: {'met' if is_met else 'MISSED'}", flush=True)

    def finish(self) -> None:
        sys.exit(0 if self.all_met else 1)

    def _print(
        self, line: str, figures: Figures, peer: str, target: float | None, is_met: bool, unit: str = "s"
    ) -> None:
        ours, theirs = (statistics.median(figures[name]) for name in (OURS, peer))
        line += f", {ours:.4g} {unit} against {theirs:.4g} {unit}"
        if target is None:
            print(line, flush=True)
        else:
            self.judge(f"{line}. Target {target:g}x", is_met)


def _best(figures: Figures, peer: str) -> str:
    return min((name for name in figures if name.startswith(peer)), key=lambda name: statistics.median(figures[name]))


def _ratio(above: Sequence[float], below: Sequence[float]) -> tuple[float, str]:
    """The median over the rounds, also as text with the quartiles."""
    ratios = [top / bottom for top, bottom in zip(above, below, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    return median, f"{median:.2f}x ({low:.2f} to {high:.2f})"


class Paced:
    """A training loop that takes one step for each call. It runs in a thread, and calls `pause` after each step."""

    def __init__(self, loop: Callable[[Callable[[], None]], object]) -> None:
        self._may_go_on = threading.Semaphore(0)
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        threading.Thread(target=self._run, args=[loop], daemon=True).start()

    def __call__(self) -> None:
        """After the last step, one more call lets the loop end."""
        self._may_go_on.release()
        if failure := self._outcomes.get():
            raise failure

    def _pause(self) -> None:
        self._outcomes.put(None)
        self._may_go_on.acquire()

    def _run(self, loop: Callable[[Callable[[], None]], object]) -> None:
        self._may_go_on.acquire()
        try:
            loop(self._pause)
            self._outcomes.put(None)
        except BaseException as error:
            self._outcomes.put(error)
