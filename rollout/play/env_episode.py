"""An episode of a Gymnasium environment, as the driver of a dialogue."""

from dataclasses import replace

from nibble.core.errors import InputError
from nibble.core.transcripts import Transcript
from nibble.core.turns import Message, tool_result, user, with_system
from nibble.core.user.failures import Failure
from nibble.policy.chat.template import ChatTemplate
from nibble.rollout.engines.interface import Reply
from nibble.rollout.play.dialogue import Dialogue, LimitReached, Question, Terms
from nibble.rollout.play.env_pool import EnvHandle
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, Turn, unusable
from nibble.rollout.play.plain_env import Action, EnvTraits, ResetResult, StepResult
from nibble.rollout.settings import RolloutSettings


class EpisodeState:
    """An episode in progress. It is told what its environment returned, and never calls it."""

    def __init__(
        self,
        env: EnvHandle,
        traits: EnvTraits,
        seeds: EpisodeSeeds,
        template: ChatTemplate,
        settings: RolloutSettings,
        token_budget: int | None,
    ) -> None:
        self.env, self.seeds = env, seeds
        self._traits, self._template, self._settings = traits, template, settings
        self.dialogue = Dialogue(template, settings, token_budget, seeds.sampling)
        self.question: Question | None = None
        """None once the episode is over."""
        self.failure: Failure | None = None
        self._last_step: StepResult | None = None
        self._stop_reason = ""

    def begin(self, start: ResetResult | Failure) -> None:
        if isinstance(start, Failure):
            return self.fail(start)
        self._start, self._system, self._terms = start, self._template.system_with(start.system), Terms(start.tools)
        self._ask(start.observation)

    def hear(self, reply: Reply) -> Action | None:
        """What the environment must be given. None if the reply's calls were malformed, and it is asked again."""
        assert self.question
        at, turns = self.dialogue.record(self.question, reply), self.dialogue.turns
        self.question = None if self._is_at_limit else self.dialogue.correction(at, self._terms)
        if self.question:
            return None
        return self.transcript() if self._traits.reads_transcripts else action_of(turns[at], self._start)

    def take_step(self, step: StepResult | Failure) -> None:
        """A reply on which the environment failed is kept too, so that it can be trained against."""
        turns = self.dialogue.turns
        if isinstance(step, Failure):
            return self.fail(step)
        if failure := unusable(step.reward, turns[-1]):
            return self.fail(failure)
        turns[-1] = replace(turns[-1], reward=step.reward)
        self._last_step, self._stop_reason = step, step.stop_reason
        if not step.stop_reason:
            self._ask(step.observation)

    def fail(self, failure: Failure) -> None:
        self.failure, self.question = failure, None

    def transcript(self) -> Transcript:
        first, *later = turns = self.dialogue.turns
        completion = [first.said, *(message for turn in later for message in (*turn.shown, turn.said))]
        is_cut = turns[-1].reply.truncated or (self._is_at_limit and bool(turns[-1].calls or turns[-1].mistake))
        ids = tuple(token for turn in turns for token in turn.reply.ids)
        stops = self._template.stop_ids
        text = self._template.codec.decode(tuple(token for token in turns[-1].reply.ids if token not in stops))
        return Transcript(
            with_system(self._system, first.shown), completion, ids, is_cut, text, bool(self._terms.tools)
        )

    def finish(self) -> Episode:
        turns, failure, last = tuple(self.dialogue.turns), self.failure, self._last_step
        if failure and (failure.is_collateral or not turns):
            return Episode.dropped(self.seeds, failure)
        episode = Episode.of(self.seeds, turns, self._stop_reason, self._settings)
        episode = replace(episode, system=self._system, task=self._start.task, tools=tuple(self._start.tools))
        if failure:
            return episode.failed(failure)
        return replace(episode, info=last.numbers, labels=last.labels) if last else episode

    @property
    def _is_at_limit(self) -> bool:
        return len(self.dialogue.turns) == self._traits.max_turns

    def _ask(self, observation: str | list[Message]) -> None:
        """A prompt that is too long to train on cuts the episode off."""
        dialogue, turns, history = self.dialogue, self.dialogue.turns, self._settings.history
        messages = self._as_messages(observation)
        try:
            if turns and (history == "all" or self._terms.tools):  # A tool's result means nothing without its call.
                self.question = dialogue.extend(len(turns) - 1, messages, self._terms)
            else:
                count = history if isinstance(history, int) else 0
                self.question = dialogue.after_latest(count, self._system, messages, self._terms)
        except LimitReached as limit:
            if not turns:
                raise InputError(f"the first {limit}: raise the budget, or lower rollout.max_tokens") from None
            self._stop_reason = limit.reason

    def _as_messages(self, observation: str | list[Message]) -> list[Message]:
        if not isinstance(observation, str):
            return observation
        calls = self.dialogue.turns[-1].said.get("tool_calls") if self.dialogue.turns else None
        return [tool_result(observation, calls[0]["function"]["name"], calls[0]["id"]) if calls else user(observation)]


def action_of(turn: Turn, start: ResetResult) -> str | Message:
    """An environment that offers tools gets the reply as a message. Neither kind gets the thinking."""
    return (
        {key: value for key, value in turn.said.items() if key != "reasoning_content"} if start.tools else turn.action
    )
