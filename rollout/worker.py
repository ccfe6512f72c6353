"""One rollout replica: an engine, and the environments that it plays."""

from collections.abc import Buffer, Iterable, Sequence
from pathlib import Path
from typing import Any

from policy.allocator import release_freed_memory
from policy.errors import CheckFailed
from policy.messages import AdapterVersion, Ids
from policy.seeds import derive_seed
from policy.settings import ModelSettings
from policy.source import find_tokenizer
from rollout.crew import Crew
from rollout.dialogue import Dialogue
from rollout.engine import Aborted, Engine, Reply, Request, Sampling
from rollout.episodes import Episode, EpisodeSeeds
from rollout.playground import Playground
from rollout.playing import Game
from rollout.probes import Probe, Prompts, probe_prompts, take_probe
from rollout.settings import ChatSettings, EnvSettings, RolloutSettings
from rollout.sglang.site import Site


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
        chat: ChatSettings | None = None,
        eval_env: EnvSettings | None = None,
    ) -> None:
        """No prompt and its reply are longer than `token_budget`, which only the embedded engine can do without."""
        self._settings, dialogue = settings, Dialogue(find_tokenizer(model.base), chat)
        # A bad environment shows before the long load.
        self._training = Playground(env, dialogue, settings, token_budget)
        self._evaluation = Playground(eval_env, dialogue, settings, token_budget) if eval_env else self._training
        self._sampling = Sampling(settings.temperature, settings.max_tokens, dialogue.stop_ids)
        self.engine: Any = make_engine(model, settings, site or Site(), token_budget or 0)
        self._dialogue, self._token_budget, self._aborts = dialogue, token_budget, 0
        self._proved: str | None = None

    def receive(self, version: AdapterVersion, shards: Iterable[Buffer]) -> bool:
        """Call it once the last episode of the version before has ended. Returns whether the engine read it back."""
        self._proved = None
        if (checksum := self.engine.load_adapter(version.name, shards)) != version.checksum:
            raise CheckFailed(
                f"adapter {version.name} has checksum {version.checksum[:12]} in the trainer, "
                f"but {checksum[:12]} in the engine"
            )
        self.engine.keep_only(version.name)
        self._proved = version.name
        # Each of the environment's threads allocates in an arena of its own, and each arena would keep its peak.
        release_freed_memory()
        return self.engine.reads_back

    def computes_in_bf16(self) -> bool:
        return self.engine.is_bf16

    def probe_prompts(self) -> Prompts:
        return probe_prompts(self._dialogue, getattr(self.engine.config, "index_topk", None), self._token_budget)

    def probe(self, prompts: Sequence[Ids], seed: int, adapter: str | None) -> Probe:
        return take_probe(self.engine, prompts, seed, self._sampling.stop_ids, adapter, self._settings.routing_replay)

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

        return (self._evaluation if seeds and seeds[0].is_evaluation else self._training).play(seeds, ask_engine)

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
        return self._training.demonstrate(seeds)

    def can_film(self) -> bool:
        return self._evaluation.can_film()

    def film(self, episode: Episode) -> bytes:
        """Of an evaluation's episode."""
        return self._evaluation.film(episode)

    def close(self) -> None:
        self.engine.close()

    def _request(self, game: Game, prompt: Ids) -> Request:
        # Of the turn before, only the last token has not yet been through the model.
        routes_from = max(game.continued_tokens(prompt) - 1, 0) if self._settings.routing_replay else None
        return Request(prompt, derive_seed(game.seeds.sampling, len(game.turns)), routes_from)
