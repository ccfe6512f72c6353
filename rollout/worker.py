"""One rollout replica: an engine, and the environments that it plays."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from policy.devices import model_device, precision_of
from policy.errors import CheckFailed, InputError
from policy.messages import AdapterVersion, Ids
from policy.seeds import derive_seed
from policy.settings import ModelSettings
from policy.source import find_source
from rollout import video
from rollout.dialogue import Dialogue
from rollout.embedded import EmbeddedEngine
from rollout.engine import Engine, Reply, Request, Sampling
from rollout.environments import TextEnv, make_env
from rollout.episodes import Episode, EpisodeSeeds
from rollout.playing import Game, Player, play_out
from rollout.settings import EnvSettings, RolloutSettings
from rollout.sync_check import SyncReport, load_and_prove


class RolloutWorker:
    def __init__(
        self, model: ModelSettings, env: EnvSettings, settings: RolloutSettings, token_budget: int | None = None
    ) -> None:
        """No prompt and its reply are longer than `token_budget`."""
        self._longest_prompt = math.inf if token_budget is None else token_budget - settings.max_tokens
        self._env_settings, self._history = env, settings.history
        self._is_bf16 = precision_of(model.dtype, model_device().type).activations.itemsize == 2
        self._envs: list[TextEnv] = [make_env(env)]  # A bad environment shows before the long load.
        self._dialogue = Dialogue(find_source(model.base, model.layers).folder)
        self._sampling = Sampling(settings.temperature, settings.max_tokens, self._dialogue.stop_ids)
        self.engine: Engine = EmbeddedEngine(model)
        self._proved: str | None = None

    def receive(self, version: AdapterVersion, shards: Iterable[bytes]) -> SyncReport:
        self._proved = None
        report = load_and_prove(self.engine, version, shards, self._is_bf16)
        self._proved = version.name
        return report

    def load_stored(self, folder: Path) -> None:
        """For evaluation, where there is no trainer to compare with."""
        self.engine.load_stored(folder)
        self._proved = str(folder)

    def play(self, seeds: Sequence[EpisodeSeeds], adapter: str) -> list[Episode]:
        if adapter != self._proved:
            raise CheckFailed(f"the engine was asked to play with adapter {adapter}, which it has not proved")

        def ask_engine(games: Sequence[Game], prompts: Sequence[Ids]) -> list[Reply]:
            turn_seeds = (derive_seed(game.seeds.sampling, len(game.turns)) for game in games)
            return self.engine.generate(list(map(Request, prompts, turn_seeds)), self._sampling, adapter)

        return self._play(seeds, ask_engine)

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        """Episodes of the environment's teacher."""
        if not callable(getattr(self._envs[0].unwrapped, "teacher", None)):
            raise InputError(f"{self._env_settings.id} has no teacher() to record: set sft.data, or sft.steps=0")
        return self._play(seeds, lambda games, _: [self._ask_teacher(game.env) for game in games])

    def can_film(self) -> bool:
        return video.can_film(self._envs[0])

    def film(self, episode: Episode) -> bytes:
        with closing(make_env(self._env_settings, render_mode="rgb_array")) as env:
            return video.film(env, episode)

    def _play(self, seeds: Sequence[EpisodeSeeds], player: Player) -> list[Episode]:
        self._envs += [make_env(self._env_settings) for _ in range(len(seeds) - len(self._envs))]
        games = [Game(env, own, self._dialogue, self._history) for env, own in zip(self._envs, seeds, strict=False)]
        return play_out(games, player, self._dialogue, self._longest_prompt)

    def _ask_teacher(self, env: TextEnv) -> Reply:
        text, limit = env.unwrapped.teacher(), self._sampling.max_tokens  # type: ignore[attr-defined]
        if not isinstance(text, str):
            raise InputError(f"the environment's teacher() returned {text!r}: return the action as text")
        if (length := len(self._dialogue.encode(text))) > limit:
            raise InputError(
                f"the teacher's {text!r} takes {length} tokens, and rollout.max_tokens is {limit}: raise it"
            )
        ids = self._dialogue.written_reply(text)[:limit]  # At the limit, the engine would sample no stop token either.
        return Reply(ids, (), truncated=length == limit)
