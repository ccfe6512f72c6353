"""One rollout replica: an engine, and the environments that it plays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nibble.core.allocator import release_freed_memory
from nibble.core.errors import CheckFailed
from nibble.core.messages import AdapterVersion, Ids, Sample
from nibble.core.seeds import derive_seed
from nibble.policy.base.source import find_tokenizer
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.chat.template import ChatTemplate
from nibble.policy.settings import ModelSpec
from nibble.rollout.engines.interface import Aborted, Engine, EngineDown, Pausable, Pause, Reply, Request, Sampling
from nibble.rollout.engines.kinds import make_engine
from nibble.rollout.engines.sglang.server_setup import ServerSetup
from nibble.rollout.fleet.interface import Shards, Worker
from nibble.rollout.fleet.probes import REPLY_TOKENS, Probe, ProbePrompts, probe_prompts
from nibble.rollout.play.agents.runner import AgentRunner
from nibble.rollout.play.episodes import Episode, EpisodeSeeds
from nibble.rollout.play.plain_env import EnvTraits
from nibble.rollout.play.runner import EpisodeRunner
from nibble.rollout.settings import EnvSettings, RolloutSettings

Runner = EpisodeRunner | AgentRunner


class RolloutWorker(Worker):
    """The `Worker` that does the work. If its engine batches continuously, many threads may `play` at once."""

    def __init__(
        self,
        model: ModelSpec,
        env: EnvSettings,
        settings: RolloutSettings,
        token_budget: int | None = None,
        setup: ServerSetup | None = None,
        chat: ChatSettings | None = None,
        eval_envs: Mapping[str, EnvSettings] | None = None,
    ) -> None:
        """No prompt and its reply are longer than `token_budget`, which only the embedded engine can do without."""
        self._settings, template = settings, ChatTemplate(find_tokenizer(model.base), chat)
        # A bad environment shows before the long load.
        kind: Callable[..., Runner] = AgentRunner if env.agent else EpisodeRunner
        runner = partial(kind, template=template, settings=settings, token_budget=token_budget, pools={})
        self._training = runner(env)
        self._evaluations = {
            name: self._training if own == env else runner(own) for name, own in (eval_envs or {"": env}).items()
        }
        self._sampling = settings.sampling(template.stop_ids)
        self.engine: Engine = make_engine(model, settings, setup or ServerSetup(), token_budget or 0)
        self._template, self._token_budget, self._aborts = template, token_budget, 0
        self._proved: str | None = None
        self._is_closed = False

    def receive(self, version: AdapterVersion, shards: Shards) -> bool:
        self._proved = None
        if (checksum := self.engine.load_adapter(version.name, shards)) != version.checksum:
            raise CheckFailed(
                f"adapter {version.name} has checksum {version.checksum[:12]} in the trainer, "
                f"but {checksum[:12]} in the engine"
            )
        self.engine.keep_only(version.name)
        self._proved = version.name
        # Each of the emulator's threads allocates in an arena of its own, and each arena would keep its peak.
        release_freed_memory()
        return self.engine.reads_back

    def computes_in_bf16(self) -> bool:
        return self.engine.is_bf16

    def probe_prompts(self) -> ProbePrompts:
        return probe_prompts(self._template, getattr(self.engine.config, "index_topk", None), self._token_budget)

    def probe(self, prompts: Sequence[Ids], seed: int, adapter: str | None) -> Probe:
        routes_from = 0 if self._settings.routing_replay else None
        requests = [Request(prompt, derive_seed(seed, row), routes_from) for row, prompt in enumerate(prompts)]
        replies = self.engine.generate(requests, Sampling(1.0, REPLY_TOKENS, self._sampling.stop_ids), adapter)
        self.engine.forget()
        samples = []
        for prompt, reply in zip(prompts, replies, strict=True):
            ids = prompt + reply.ids
            samples.append(Sample(ids, tuple(range(len(prompt), len(ids))), reply.logprobs, routes=reply.routes))
        return {"decoding": samples, "prefill": [self.engine.reread(sample, adapter) for sample in samples]}

    def load_stored(self, folder: Path) -> None:
        self.engine.load_stored(folder)
        self._proved = str(folder)

    def play(self, seeds: Sequence[EpisodeSeeds], adapter: str | None) -> list[Episode]:
        if adapter != self._proved:
            raise CheckFailed(f"the engine was asked to play with adapter {adapter}, which it has not proved")
        aborts = self._aborts

        def advance(requests: Sequence[Request], pause: Pause) -> Sequence[Reply | None]:
            if self._aborts != aborts:
                raise Aborted
            return self.engine.advance(requests, self._sampling_of(seeds[0]), adapter, pause)

        try:
            return self._runner_of(seeds[0]).play(seeds, Pausable(advance)) if seeds else []
        finally:
            self.engine.forget()  # A run that resumes with the next call has no cache, and must round alike.
            if self._is_closed:  # That ended the environments too, which is no fault of theirs or of the replies.
                raise EngineDown("it was closed in mid-episode")

    def abort(self) -> None:
        self._aborts += 1
        self.engine.abort()

    def release_cache(self) -> None:
        self.engine.release_cache()

    def resume_cache(self) -> None:
        self.engine.resume_cache()

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        return self._training.demonstrate(seeds)

    def traits(self, eval_set: str | None = None) -> EnvTraits:
        return (self._training if eval_set is None else self._evaluations[eval_set]).traits

    def film(self, episode: Episode) -> bytes:
        return self._runner_of(episode.seeds).film(episode)

    def close(self) -> None:
        self._is_closed = True
        for runner in (self._training, *self._evaluations.values()):
            runner.close()
        self.engine.close()

    def _runner_of(self, seeds: EpisodeSeeds) -> Runner:
        return self._evaluations[seeds.eval_set] if seeds.is_evaluation else self._training

    def _sampling_of(self, seeds: EpisodeSeeds) -> Sampling:
        return self._sampling if seeds.temperature is None else replace(self._sampling, temperature=seeds.temperature)
