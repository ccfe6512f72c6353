"""What `env.args` may hold. docs/mario.md says what each is for."""

from dataclasses import dataclass

from nibble.envs.mario.presses import MAX_PRESSES
from nibble.envs.mario.text_map import GAUGES, HEIGHTS, WIDTHS, MapView

MAX_START_DELAY = 120  # Frames. No level can kill Mario so soon.


@dataclass(frozen=True)
class MarioArguments:
    view: str = "words"
    columns: int = MapView.columns
    rows: int | None = MapView.rows
    gauges: tuple[str, ...] = MapView.gauges
    rules: bool = True
    start_delay: int = 0
    start_anywhere: bool = False
    stretch: int | None = None
    teacher: str = "scripted"
    presses: int = 4
    lookahead: int | None = None
    pace: str = "run"
    slips: float = 0.0
    search_tries: int = 6000
    search_noise: float = 0.0
    snapshots: int = 4000

    def __post_init__(self) -> None:
        self._check_choice("view", "words", "map")
        self._check_choice("teacher", "scripted", "search")
        self._check_choice("pace", "run", "walk")
        self._check_count("columns", WIDTHS[0], WIDTHS[-1])
        self._check_count("rows", HEIGHTS[0], HEIGHTS[-1], may_be_null=True)
        self._check_count("start_delay", 0, MAX_START_DELAY)
        self._check_count("stretch", 1, may_be_null=True)
        self._check_count("presses", 1, MAX_PRESSES)
        self._check_count("lookahead", 4, 16, may_be_null=True)
        self._check_count("search_tries", 1)
        self._check_count("snapshots", 1)
        for name in ("slips", "search_noise"):
            value = getattr(self, name)
            self._check(name, type(value) in (int, float) and 0 <= value <= 1, "a number from 0 to 1")
        for name in ("rules", "start_anywhere"):
            self._check(name, type(getattr(self, name)) is bool, "true or false")
        is_list = isinstance(self.gauges, list | tuple) and len(self.gauges) > 0
        self._check(
            "gauges", is_list and all(name in list(GAUGES) for name in self.gauges), f"a list of {', '.join(GAUGES)}"
        )
        object.__setattr__(self, "gauges", tuple(self.gauges))  # A recipe gives a list.
        self._check_needs(self.view == "map", "view: map", "columns", "rows", "gauges", "rules")
        self._check_needs(
            (self.view, self.teacher) == ("map", "search"), "view: map and teacher: search", "presses", "lookahead"
        )
        self._check_needs(self.teacher == "search", "teacher: search", "start_anywhere")
        self._check_needs(self.lookahead is not None, "a lookahead", "pace", "slips")

    def _check(self, name: str, is_right: bool, wanted: str) -> None:
        if not is_right:
            raise ValueError(f"{name} is {getattr(self, name)!r}: give {wanted}")

    def _check_choice(self, name: str, *choices: str) -> None:
        self._check(name, getattr(self, name) in choices, " or ".join(choices))

    def _check_count(self, name: str, least: int, most: int | None = None, may_be_null: bool = False) -> None:
        value, wanted = getattr(self, name), f"of at least {least}" if most is None else f"from {least} to {most}"
        is_in_range = type(value) is int and least <= value <= (most or value)
        self._check(
            name, is_in_range or (may_be_null and value is None), f"a whole number {wanted}" + ", or null" * may_be_null
        )

    def _check_needs(self, is_met: bool, need: str, *names: str) -> None:
        """Or the argument would be ignored."""
        for name in names:
            is_default = getattr(self, name) == getattr(MarioArguments, name)
            self._check(name, is_met or is_default, f"{need} too, or leave it out")
