"""Checks on an environment's tasks that the driver can make before any model loads, if the environment lists them."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Protocol, cast

from nibble.core.errors import InputError
from nibble.core.messages import Tasks
from nibble.core.progress import log
from nibble.core.turns import Message, with_system
from nibble.envs.entry_points import entry_point_of
from nibble.policy.chat.template import ChatTemplate, TemplateRefusal, system_turn, user
from nibble.rl.recipe.schema import EvalSettings
from nibble.rollout.play.agents.checks import AgentChecks
from nibble.rollout.settings import MOST_EPISODES, EnvSettings

_SLACK = 64  # Tokens, for the frame of a turn.

_Asked = tuple[int, ...]
"""The `hash` of each user's turn in a prompt, stripped."""


class Checks(Protocol):
    """A module that an installed package names under the entry points `nibble.checks`, by an environment's id."""

    def located(self, args: Mapping[str, Any], locate: Callable[[str], str]) -> dict[str, Any]:
        """`args`, with each path passed through `locate`."""

    def tasks(self, args: Mapping[str, Any], key: str) -> Tasks:
        """Raises `InputError` for bad `args`, which the recipe has under `key`."""


def checks_of(env: EnvSettings) -> Checks | None:
    if env.agent:
        return AgentChecks(env.agent)
    entry = entry_point_of(env.id, "nibble.checks")
    return cast(Checks, entry.load()) if entry else None


def with_reward_settled(env: EnvSettings, is_needed: bool) -> EnvSettings:
    """Its checks may name, as `UNSCORED`, the args with which it pays nothing. Only distillation may have those."""
    unscored: dict[str, Any] = getattr(checks_of(env), "UNSCORED", {})
    if is_needed:  # So that its checks ask for one.
        return env.changed(args=dict(item for item in env.args.items() if item not in unscored.items()))
    return env.changed(args=unscored | env.args)


def is_unscored(env: EnvSettings) -> bool:
    return with_reward_settled(env, is_needed=True).args != env.args


def checked_evaluation(env: EnvSettings, settings: EvalSettings, key: str = "eval.args") -> EvalSettings:
    """With the default number of episodes: every held-out task, and of those that are trained on, none twice."""
    if not (found := _tasks(env, settings.args, key)):
        return settings
    training, evaluated = found
    _warn_of_leak(training, evaluated, training.source, partial(_found_in, training))
    if "episodes" in settings.model_fields_set:
        return settings
    most = settings.episodes if evaluated.source == training.source else MOST_EPISODES // settings.samples
    return settings.changed(episodes=min(evaluated.count, most))


def check_not_cloned(env: EnvSettings, eval_args: Mapping[str, Any], cloned: Collection[int]) -> None:
    """`cloned` is `SftData.prompts`."""
    if found := _tasks(env, eval_args):
        _warn_of_leak(*found, "sft.data", lambda asked: {one for one in asked if all(turn in cloned for turn in one)})


def check_prompt_lengths(
    env: EnvSettings, eval_args: Mapping[str, Any], load_template: Callable[[], ChatTemplate], longest: int
) -> None:
    """One that is too long would stop the run at whichever step drew it."""
    if env.agent or not (found := _tasks(env, eval_args)):
        return
    plain = load_template()
    for tasks in found[:1] if found[0].source == found[1].source and not eval_args else found:
        template = plain.with_tools(tasks.tools)
        frame = max(
            len(template.opening([*system_turn(system), user(".")])) for system in ("", "." * bool(plain.system))
        )
        shapes = {("user",)}  # A template may refuse an order of roles, so each order is rendered once.
        for index, own in enumerate(tasks.prompts()):
            messages = with_system(plain.system, own)
            shape = tuple(turn["role"] for turn in messages)
            if shape in shapes and frame + sum(map(_most_tokens, messages)) <= longest:
                continue
            shapes.add(shape)
            try:
                tokens = len(template.opening(messages, may_be_templated=True))
            except TemplateRefusal as error:
                raise InputError(f"{tasks.where(index)}: {error}") from None
            if tokens > longest:
                raise InputError(
                    f"{tasks.where(index)}: the prompt {own[-1]['content']!r:.80} has {tokens:,} tokens, and with "
                    f"rollout.max_tokens it passes trainer.token_budget by {tokens - longest:,}: "
                    "remove it, or raise the budget"
                )


def _most_tokens(turn: Message) -> float:
    """A token has at least a byte. What a template makes of a tool call is not known."""
    return _SLACK + len(turn["content"].encode()) if len(turn) == 2 else math.inf


def _tasks(env: EnvSettings, eval_args: Mapping[str, Any], key: str = "eval.args") -> tuple[Tasks, Tasks] | None:
    """Of training, and of evaluation."""
    if (checks := checks_of(env)) is None:
        return None
    return checks.tasks(env.args, "env.args"), checks.tasks({**env.args, **eval_args}, key)


def _warn_of_leak(training: Tasks, evaluated: Tasks, where: str, find: Callable[[set[_Asked]], set[_Asked]]) -> None:
    """`find` picks those that are trained on."""
    if evaluated.source == training.source:
        return
    asked = list(map(_asked, evaluated.prompts()))
    seen = find({*asked} - {()})
    if leaked := [index for index, one in enumerate(asked) if one in seen]:
        example = evaluated.prompt(leaked[0])[-1]["content"]
        log.warning(
            f"{len(leaked):,} of the {evaluated.count:,} prompts in {evaluated.source} are also in {where}, "
            f"such as {example!r:.80}, so they are not held out: remove them from one file"
        )


def _found_in(tasks: Tasks, asked: set[_Asked]) -> set[_Asked]:
    return asked.intersection(map(_asked, tasks.prompts()))


def _asked(prompt: list[Message]) -> _Asked:
    return tuple(hash(turn["content"].strip()) for turn in prompt if turn["role"] == "user")
