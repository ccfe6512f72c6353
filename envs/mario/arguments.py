"""What `env.args` may hold. docs/mario.md says what each is for."""

import json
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
    clearance: int = 0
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
        self._check_count("clearance", 0, 48)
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
        self._check_needs()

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

    def _check_needs(self) -> None:
        """Or an argument would be ignored. One message names them all, as a recipe may have set them."""
        has_map, has_search = self.view == "map", self.teacher == "search"
        needs = [
            (has_map, "view: map", ("columns", "rows", "gauges", "rules")),
            (has_map and has_search, "view: map and teacher: search", ("presses", "lookahead")),
            (has_search, "teacher: search", ("start_anywhere",)),
            (has_map and has_search and self.lookahead, "a lookahead", ("pace", "clearance", "slips")),
        ]
        unmet = {name: need for is_met, need, names in needs for name in names if not is_met}
        defaults = {name: getattr(MarioArguments, name) for name in unmet}
        if ignored := [name for name in unmet if getattr(self, name) != defaults[name]]:
            mend = ", ".join(f"{name}: {json.dumps(defaults[name])}" for name in ignored)
            self._check(ignored[0], False, f"{unmet[ignored[0]]} too, or set {mend}")
