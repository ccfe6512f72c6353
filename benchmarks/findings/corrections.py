"""Demonstrations in which the teacher answers the states that a learner got itself into: one round of DAgger."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from nibble.envs.mario.env import MarioEnv
from nibble.envs.mario.search import SearchFailed
from nibble.rl.report.stored_episodes import StoredEpisode, episode_files
from nibble.rl.report.stored_run import StoredRun

Lesson = tuple[str, str]
"""An observation, and the teacher's reply."""


def write_corrections(learner: StoredRun, out: Path) -> None:
    """Half of the learner's number of the teacher's own episodes, and as many turns again of corrections."""
    arguments = learner.setting("env.args")
    env, count = MarioEnv(**arguments), learner.setting("sft.teacher_episodes") // 2
    own = [lesson for seed in range(count) for lesson in _demonstrated(env, learner.setting("seed") * count + seed)]
    played = [episode for episode in episode_files(learner)[-1].read() if episode.eval_set == "trained"]
    lessons = chain(own, islice(corrected(MarioEnv(**arguments | {"slips": 0}), played), len(own)))
    rows = ([{"role": "user", "content": seen}, {"role": "assistant", "content": said}] for seen, said in lessons)
    out.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))


def corrected(env: MarioEnv, episodes: Iterable[StoredEpisode]) -> Iterator[Lesson]:
    for episode in episodes:
        observation, _ = env.reset(seed=episode.seed)
        for turn in episode.turns:
            assert observation == turn["observation"]
            with suppress(SearchFailed):  # Mario is already lost.
                yield observation, env.teacher()
            observation, *_ = env.step(turn["action"])


def _demonstrated(env: MarioEnv, seed: int) -> Iterator[Lesson]:
    observation, info = env.reset(seed=seed)
    with suppress(SearchFailed):
        while "ending" not in info:
            yield observation, (reply := env.teacher())
            observation, *_, info = env.step(reply)
