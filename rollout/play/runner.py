"""Playing many episodes of an environment at once, a turn at a time, with the policy or with its teacher."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, groupby

from PIL import Image

from nibble.core.errors import InputError
from nibble.core.transcripts import Score
from nibble.core.turns import Message
from nibble.core.user.failures import CallFailed, Failure
from nibble.policy.chat.template import ChatTemplate
from nibble.rollout.engines.interface import Generate, Reply, until_paused, without_stragglers
from nibble.rollout.play.drops import EnvironmentFailed
from nibble.rollout.play.env_episode import EpisodeState, action_of
from nibble.rollout.play.env_pool import EnvHandle, EnvPool, WorkerPools
from nibble.rollout.play.episodes import Episode, EpisodeSeeds
from nibble.rollout.play.plain_env import PlainEnv
from nibble.rollout.play.retries import until_not_lost
from nibble.rollout.play.stop_strings import sample_until
from nibble.rollout.settings import EnvSettings, RolloutSettings

_TAUGHT_AT_ONCE = 64  # Each episode in progress has an instance of the environment, and no engine wants a batch.

Player = Callable[[Sequence[EpisodeState]], Sequence[Reply | Failure | None]]
"""Answers each episode's question, or gives None to be asked again. A `Failure` is a teacher's."""


class EpisodeRunner:
    """Plays episodes in a pool of one environment's instances. Any thread may use it."""

    def __init__(
        self,
        env: EnvSettings,
        template: ChatTemplate,
        settings: RolloutSettings,
        token_budget: int | None,
        pools: WorkerPools | None = None,
    ) -> None:
        self._name, self._template, self._settings, self._token_budget = env.id, template, settings, token_budget
        self._envs = EnvPool(env, {} if pools is None else pools)
        self.traits = self._envs.traits

    def play(self, seeds: Sequence[EpisodeSeeds], generate: Generate) -> list[Episode]:
        def ask_policy(states: Sequence[EpisodeState]) -> Sequence[Reply | None]:
            asked = [(state.dialogue, state.question) for state in states if state.question]
            requests = [question.request for _, question in asked]
            if not self._settings.stop:
                return until_paused(generate, requests, without_stragglers(len(requests)))
            return sample_until(generate, requests, [dialogue.stop_test(question) for dialogue, question in asked])

        return self._play(seeds, ask_policy)

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        if not self.traits.has_teacher:
            raise InputError(f"{self._name} has no teacher() to record: set sft.data, or sft.steps=0")
        shares = batched(seeds, _TAUGHT_AT_ONCE, strict=False)
        episodes = [episode for share in shares for episode in self._play(share, self._ask_teachers)]
        if mistake := next((turn.mistake for episode in episodes for turn in episode.turns if turn.mistake), None):
            raise InputError(f"the teacher made a wrong tool call, so mend its teacher(): {mistake}")
        return episodes

    def film(self, episode: Episode) -> bytes:
        try:
            with self._envs.for_filming() as env:
                return _film(env, episode, self.traits.fps)
        except CallFailed as error:
            raise EnvironmentFailed(f"the environment failed while it was filmed: {error.failure}") from None

    def close(self) -> None:
        self._envs.close()

    def _play(self, seeds: Sequence[EpisodeSeeds], player: Player) -> list[Episode]:
        played = until_not_lost(seeds, partial(self._try, player), _failure_of)
        episodes = [
            Episode.dropped(own, one) if isinstance(one, Failure) else one.finish()
            for own, one in zip(seeds, played, strict=True)
        ]
        if self.traits.reads_transcripts:
            ended = {
                at: one for at, one in enumerate(played) if isinstance(one, EpisodeState) and episodes[at].has_ended
            }
            for at, score in zip(ended, self._score(list(ended.values())), strict=True):
                episodes[at] = episodes[at].scored(score)
        return episodes

    def _try(self, player: Player, seeds: Sequence[EpisodeSeeds]) -> list[EpisodeState | Failure]:
        make = partial(EpisodeState, template=self._template, settings=self._settings, token_budget=self._token_budget)
        played = [
            env if isinstance(env, Failure) else make(env, self.traits, own)
            for env, own in zip(self._envs.borrow(len(seeds)), seeds, strict=True)
        ]
        states = [state for state in played if isinstance(state, EpisodeState)]
        try:
            self._play_out(states, player)
        finally:
            self._envs.give_back([(state.env, state.failure) for state in states])
        return played

    def _play_out(self, states: Sequence[EpisodeState], player: Player) -> None:
        """The episodes that have a reply take their turn together, so the engine's batches never depend on timing."""
        starts = self._envs.run([partial(state.env.call, PlainEnv.reset, state.seeds.env) for state in states])
        for state, start in zip(states, starts, strict=True):
            state.begin(start)
        while waiting := [state for state in states if state.question]:
            steps = {}
            for state, reply in zip(waiting, player(waiting), strict=True):
                if isinstance(reply, Failure):
                    state.fail(reply)
                elif reply and (action := state.hear(reply)) is not None:
                    steps[state] = partial(state.env.call, PlainEnv.step, action)
            for state, step in zip(steps, self._envs.run(list(steps.values())), strict=True):
                state.take_step(step)

    def _score(self, states: Sequence[EpisodeState]) -> list[Score | Failure]:
        """The episodes of a task are scored together, as a reward function may compare them."""

        def score(group: Sequence[EpisodeState]) -> list[Score | Failure]:
            seeds, transcripts = group[0].seeds, [one.transcript() for one in group]
            return group[0].env.call(PlainEnv.score, seeds.env, transcripts, seeds.progress)

        groups = [list(group) for _, group in groupby(states, lambda state: state.seeds.env)]
        results = self._envs.run([partial(score, group) for group in groups])
        return [
            one
            for group, result in zip(groups, results, strict=True)
            for one in ([result] * len(group) if isinstance(result, Failure) else result)
        ]

    def _ask_teachers(self, states: Sequence[EpisodeState]) -> list[Reply | Failure]:
        said = self._envs.run([partial(state.env.call, PlainEnv.teacher) for state in states])
        return [
            one if isinstance(one, Failure) else self._as_reply(state, one)
            for state, one in zip(states, said, strict=True)
        ]

    def _as_reply(self, state: EpisodeState, message: Message) -> Reply:
        assert state.question
        template, limit = state.dialogue.template_for(state.question.terms), self._settings.max_tokens
        ids = template.written_message(state.question.request.prompt, message)
        if (length := len(ids) - len(template.end)) > limit:
            raise InputError(
                f"the teacher's {message['content']!r} takes {length} tokens, "
                f"and rollout.max_tokens is {limit}: raise it"
            )
        return Reply(ids[:limit], (), truncated=length == limit)  # The engine would sample no stop token either.


def _failure_of(played: EpisodeState | Failure) -> Failure | None:
    return played if isinstance(played, Failure) else played.failure


def _film(env: EnvHandle, episode: Episode, fps: float) -> bytes:
    """A GIF: repeat the episode's actions in `env`, which renders to arrays, and take a picture after each."""
    start = env.call(PlainEnv.reset, episode.seeds.env)
    pictures = []
    for turn in (turn for turn in episode.turns if not turn.is_corrected):
        step = env.call(PlainEnv.step, action_of(turn, start))
        pictures.append(Image.fromarray(env.call(PlainEnv.render)))
        if step.stop_reason:
            break
    file = io.BytesIO()
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=1000 / fps, loop=0)
    return file.getvalue()
