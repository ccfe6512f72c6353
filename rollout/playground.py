"""An environment's instances, and playing episodes in them with the policy or with its teacher."""

import math
from collections.abc import Sequence
from typing import Any

from policy.errors import InputError
from policy.messages import Ids
from rollout import video
from rollout.crew import Crew
from rollout.dialogue import Dialogue
from rollout.engine import Reply
from rollout.episodes import Episode, EpisodeSeeds, Failure
from rollout.instances import Instances
from rollout.playing import Game, Player, dropped, play_out
from rollout.settings import EnvSettings, RolloutSettings


class Playground:
    """Any thread may use it."""

    def __init__(
        self, env: EnvSettings, dialogue: Dialogue, settings: RolloutSettings, token_budget: int | None
    ) -> None:
        self._name, self._envs, self._dialogue, self._settings = env.id, Instances(env), dialogue, settings
        self._longest_prompt = math.inf if token_budget is None else token_budget - settings.max_tokens

    def play(self, seeds: Sequence[EpisodeSeeds], player: Player) -> list[Episode]:
        with self._envs.crew() as crew:
            envs = self._envs.borrow(len(seeds), crew)
            games = [
                Game(env, own, self._dialogue, self._settings)
                for env, own in zip(envs, seeds, strict=True)
                if not isinstance(env, Failure)
            ]
            try:
                played = iter(play_out(games, player, self._dialogue, self._longest_prompt, crew))
            finally:
                self._envs.give_back([(game.env, game.failure) for game in games], crew)
        return [
            dropped(own, env) if isinstance(env, Failure) else next(played)
            for env, own in zip(envs, seeds, strict=True)
        ]

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        if not callable(getattr(self._envs.first.unwrapped, "teacher", None)):
            raise InputError(f"{self._name} has no teacher() to record: set sft.data, or sft.steps=0")
        return self.play(seeds, self._ask_teachers)

    def can_film(self) -> bool:
        return video.can_film(self._envs.first)

    def film(self, episode: Episode) -> bytes:
        with self._envs.for_filming() as env:
            return video.film(env, episode)

    def _ask_teachers(self, games: Sequence[Game], _: Sequence[Ids], crew: Crew) -> list[Reply | Failure]:
        texts = crew.run([game.env.unwrapped.teacher for game in games])  # type: ignore[attr-defined]
        return [text if isinstance(text, Failure) else self._as_reply(text) for text in texts]

    def _as_reply(self, text: Any) -> Reply:
        limit = self._settings.max_tokens
        if not isinstance(text, str):
            raise InputError(f"the environment's teacher() returned {text!r}: return the action as text")
        if (length := len(self._dialogue.encode(text))) > limit:
            raise InputError(
                f"the teacher's {text!r} takes {length} tokens, and rollout.max_tokens is {limit}: raise it"
            )
        ids = self._dialogue.written_reply(text)[:limit]  # At the limit, the engine would sample no stop token either.
        return Reply(ids, (), truncated=length == limit)
