"""Run folders made by hand, and their reports."""

import base64
import json
import re
from contextlib import contextmanager
from functools import cached_property
from html.parser import HTMLParser

from nibble.core.turns import assistant, system_turn, tool_call, tool_result, user
from nibble.core.user.failures import Failure
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.report.page import write_report
from nibble.rl.store.run_folder import RunFolder
from nibble.rollout.engines.interface import Reply
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, Turn
from nibble.rollout.play.groups import Collection, Group

HOSTILE = "</samp></title>\"'><script>alert(1)</script><img src=x onerror=alert(1)> &amp; {{ 7 * 7 }} $\\frac$ <!--"


class Page(HTMLParser):
    """The text under each heading, the rows of tables, and every element."""

    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self.rows, self.sections = source, [], {}, {"": ""}
        self._heading, self._cells, self._inside = "", [], None
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag in ("h2", "td", "th"):
            self._inside = tag
            self._cells.append("")

    def handle_endtag(self, tag):
        if tag == self._inside:
            self._inside = None
        if tag == "h2":
            self._heading = self._cells.pop()
            self.sections[self._heading] = ""
        if tag == "tr":
            self.rows[self._cells[0]], self._cells = self._cells[1:], []

    def handle_data(self, data):
        if self._inside:
            self._cells[-1] += data
        if self._inside != "h2":
            self.sections[self._heading] += data

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]

    @cached_property
    def data(self):
        """What the episode browser is given."""
        return json.loads(re.search(r'id="data">(.*?)</script>', self.source)[1])

    def episodes(self, title):
        return [one for one in self.data["episodes"] if self.data["sources"][one["source"]]["title"] == title]

    @property
    def gifs(self):
        return [base64.b64decode(image["src"].removeprefix("data:image/gif;base64,")) for image in self.all("img")]


@contextmanager
def new_run(path, *keys):
    folder = RunFolder(load_recipe("mario-tiny", [f"run_dir={path}", *keys]))
    with folder.opened():
        folder.write_recipe()
        yield folder


def run_with(path, *keys, sft=(), dapo=()):
    with new_run(path, *keys) as folder:
        for stage, lines in (("sft", sft), ("dapo", dapo)):
            for step, metrics in enumerate(lines, start=1):
                folder.append({"stage": stage, "step": step, **metrics})
    return folder


def episode(*actions, observation="gap:1 >", reward=1.0, info=None, **fields):
    turns = tuple(Turn(observation, (1,), Reply((2,), (-0.1,), False), action, reward) for action in actions)
    return Episode(EpisodeSeeds(7, 8), turns, info or {}, **fields)


def mario(level, ending, distance):
    info = {"distance": distance, "is_success": ending == "flag"}
    return episode("run", info=info, labels={"level": level, "ending": ending})


def dropped(cause):
    return episode(stop_reason="raised", failure=Failure("raised", cause))


def page_of(tmp_path, *folders, steps=None):
    write_report([folder.path for folder in folders], tmp_path / "report.html", steps)
    return Page((tmp_path / "report.html").read_bytes().decode())


def groups_of(*groups):
    """From lists of episodes. Those with rewards that differ are trained on."""
    drawn = tuple(Group.of(episodes) for episodes in groups)
    return Collection(drawn, tuple(group for group in drawn if not group.is_constant))


def agent_episode(text="391"):
    """It calls a tool, asks a second model, calls wrongly, goes back to its first reply, and is cut off."""

    def turn(action, tokens, parent, *messages, reward=0.0, cut=False, **fields):
        reply = Reply((2,) * tokens, (-0.1,) * tokens, cut)
        return Turn(messages[-1]["content"], (1,), reply, action, reward, parent, messages=messages, **fields)

    call = tool_call("multiply", {"a": 17, "b": text})
    turns = (
        turn("", 12, None, *system_turn("Use the tools."), user("17 * 23?"), thinking=f"Maybe {text}.", calls=(call,)),
        turn("It is.", 3, None, user("Be strict."), assistant("I will."), user(f"Is it {text}?")),
        turn("<tool_call>{", 4, 0, tool_result(text, "multiply"), mistake=f"not JSON: {text}"),
        turn("It is 39", 5, 0, tool_result("shortened", "multiply"), reward=0.75, cut=True),
    )
    info = {"reward/math": 0.5, "reward/format": 0.25, "is_success": False}
    return Episode(EpisodeSeeds(7, 8), turns, info, system="Use the tools.", task={"answer": text, "tags": [1, text]})
