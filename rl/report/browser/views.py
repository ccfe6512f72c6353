"""An episode in the form that script.js shows. Each stored string is a number, its place in one table of texts."""

import json
import math
from typing import Any

from nibble.rl.report.stored_episodes import StoredEpisode
from nibble.rl.report.stored_run import number
from nibble.rl.report.text import printable
from nibble.rl.watch.turn_blocks import blocks_of, written

END_TURNS = 20
"""How many turns a shortened episode keeps at each end."""

View = dict[str, Any]


class Views:
    """A group's episodes share their task and prompt, and the table holds each text once."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self.size = 0
        """The bytes that the views and texts so far add to the page."""

    def of(self, episode: StoredEpisode, is_whole: bool, **place: int) -> View:
        def text(value: Any) -> int:
            shown = printable(written(value), is_whole)
            if shown not in self.texts:
                self.texts[shown] = len(self.texts)
                self.size += len(as_json(shown).encode()) + 1
            return self.texts[shown]

        turns = episode.turns
        places = list(range(len(turns)))
        places = places if is_whole else places[:END_TURNS] + places[END_TURNS:][-END_TURNS:]
        view = place | {
            "seed": text(episode.seed),
            "reward": _finite(episode.reward),
            "penalty": _finite(episode.penalty),
            "set": text(episode.eval_set) if episode.eval_set else None,
            "group": episode.group,
            "trained": episode.trained,
            "picked": not episode.in_sample,
            "stop": text(episode.stop_reason),
            "failure": None if episode.failure is None else text(episode.failure),
            "cut": episode.stop_reason in ("token_budget", "episode_tokens") or any(turn.get("cut") for turn in turns),
            "calls": sum(len(turn.get("calls", ())) for turn in turns),
            "mistaken": any(turn.get("mistake") for turn in turns),
            "tokens": _finite(sum(number(turn.get("tokens")) for turn in turns)),
            "length": len(turns),
            "parents": _parents(turns),
            "info": [[text(name), _finite(value)] for name, value in episode.info.items()],
            "labels": [[text(name), text(value)] for name, value in episode.labels.items()],
            "task": [[text(name), text(value)] for name, value in episode.task.items()],
            "system": text(episode.system) if episode.system else None,
            "turns": [
                [
                    at,
                    _finite(number(turns[at]["reward"])),
                    _finite(number(turns[at].get("tokens"))),
                    int(bool(turns[at].get("cut"))),
                    [[one.kind, text(one.heading), text(one.text)] for one in blocks_of(turns[at], episode.system)],
                ]
                for at in places
            ],
        }
        return self.counted({name: value for name, value in view.items() if not (value is None or value is False)})

    def counted(self, view: View) -> View:
        self.size += len(as_json(view)) + 1
        return view


def as_json(value: Any) -> str:
    """With no `<`, so that nothing in it can end the element that holds it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _parents(turns: list[dict[str, Any]]) -> list[int | None] | None:
    """None if each turn continues the last."""
    row = [at - 1 if at else None for at in range(len(turns))]
    parents = [turn.get("parent", last) for turn, last in zip(turns, row, strict=True)]
    if any(parent is not None and parent not in range(at) for at, parent in enumerate(parents)):
        raise TypeError("a turn's parent is not an earlier turn")
    return None if parents == row else parents


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
