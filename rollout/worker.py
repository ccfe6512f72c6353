"""One rollout replica: an engine, and the environments that it plays."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from policy.errors import CheckFailed, InputError
from policy.messages import AdapterVersion, Ids
from policy.seeds import derive_seed
from policy.settings import ModelSettings
from policy.source import find_source
from rollout import video
from rollout.crew import Crew
from rollout.dialogue import Dialogue
from rollout.engine import Aborted, Engine, Reply, Request, Sampling
from rollout.episodes import Episode, EpisodeSeeds, Failure
from rollout.instances import Instances
from rollout.playing import Game, Player, dropped, play_out
from rollout.settings import EnvSettings, RolloutSettings
from rollout.sglang.site import Site
from rollout.sync_check import Prover, SyncReport


def make_engine(model: ModelSettings, settings: RolloutSettings, site: Site, longest: int) -> Engine:
    """Each is imported only if it is used: the embedded one brings the kernels."""
    if settings.engine == "sglang":
        from rollout.sglang.engine import SglangEngine

        return SglangEngine(model, settings, site, longest)
    from rollout.embedded import EmbeddedEngine

    return EmbeddedEngine(model)


class RolloutWorker:
    """With SGLang, many threads may `play` at once, and `abort` may be called meanwhile."""

    def __init__(
        self,
        model: ModelSettings,
        env: EnvSettings,
        settings: RolloutSettings,
        token_budget: int | None = None,
        site: Site | None = None,
    ) -> None:
        """No prompt and its reply are longer than `token_budget`, which only the embedded engine can do without."""
        self._longest_prompt = math.inf if token_budget is None else token_budget - settings.max_tokens
        self._env_settings, self._settings = env, settings
        self._envs = Instances(env)  # A bad environment shows before the long load.
        self._dialogue = Dialogue(find_source(model.base, model.layers).folder)
        self._sampling = Sampling(settings.temperature, settings.max_tokens, self._dialogue.stop_ids)
        self.engine: Any = make_engine(model, settings, site or Site(), token_budget or 0)
        self._prover, self._aborts = Prover(self.engine), 0
        self._proved: str | None = None

    def receive(self, version: AdapterVersion, shards: Iterable[bytes]) -> SyncReport:
        """Call it once the last episode of the version before has ended."""
        self._proved = None
        report = self._prover.load_and_prove(version, shards)
        self.engine.keep_only(version.name)
        self._proved = version.name
        return report

    def load_stored(self, folder: Path) -> None:
        """For evaluation, where there is no trainer to compare with."""
        self.engine.load_stored(folder)
        self._proved = str(folder)

    def play(self, seeds: Sequence[EpisodeSeeds], adapter: str) -> list[Episode]:
        """An episode for each of `seeds`. One whose environment misbehaved has only its `failure`."""
        if adapter != self._proved:
            raise CheckFailed(f"the engine was asked to play with adapter {adapter}, which it has not proved")
        aborts = self._aborts

        def ask_engine(games: Sequence[Game], prompts: Sequence[Ids], _: Crew) -> list[Reply]:
            if self._aborts != aborts:
                raise Aborted
            return self.engine.generate(list(map(self._request, games, prompts)), self._sampling, adapter)

        return self._play(seeds, ask_engine)

    def play_one(self, seeds: EpisodeSeeds, adapter: str) -> Episode:
        return self.play([seeds], adapter)[0]

    def abort(self) -> None:
        """Every `play` in progress raises `Aborted`."""
        self._aborts += 1
        self.engine.abort()

    def release_cache(self) -> None:
        self.engine.release_cache()

    def resume_cache(self) -> None:
        self.engine.resume_cache()

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        """Episodes of the environment's teacher."""
        if not callable(getattr(self._envs.first.unwrapped, "teacher", None)):
            raise InputError(f"{self._env_settings.id} has no teacher() to record: set sft.data, or sft.steps=0")
        return self._play(seeds, self._ask_teachers)

    def can_film(self) -> bool:
        return video.can_film(self._envs.first)

    def film(self, episode: Episode) -> bytes:
        with self._envs.for_filming() as env:
            return video.film(env, episode)

    def close(self) -> None:
        self.engine.close()

    def _request(self, game: Game, prompt: Ids) -> Request:
        # Of the turn before, only the last token has not yet been through the model.
        routes_from = max(game.continued_tokens(prompt) - 1, 0) if self._settings.routing_replay else None
        return Request(prompt, derive_seed(game.seeds.sampling, len(game.turns)), routes_from)

    def _play(self, seeds: Sequence[EpisodeSeeds], player: Player) -> list[Episode]:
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

    def _ask_teachers(self, games: Sequence[Game], _: Sequence[Ids], crew: Crew) -> list[Reply | Failure]:
        texts = crew.run([game.env.unwrapped.teacher for game in games])  # type: ignore[attr-defined]
        return [text if isinstance(text, Failure) else self._as_reply(text) for text in texts]

    def _as_reply(self, text: Any) -> Reply:
        limit = self._sampling.max_tokens
        if not isinstance(text, str):
            raise InputError(f"the environment's teacher() returned {text!r}: return the action as text")
        if (length := len(self._dialogue.encode(text))) > limit:
            raise InputError(
                f"the teacher's {text!r} takes {length} tokens, and rollout.max_tokens is {limit}: raise it"
            )
        ids = self._dialogue.written_reply(text)[:limit]  # At the limit, the engine would sample no stop token either.
        return Reply(ids, (), truncated=length == limit)
