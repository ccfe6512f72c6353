"""Recording the environment's teacher, for SFT in the same run or as a file of messages."""

import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from policy.errors import InputError
from policy.source import find_tokenizer
from rl.schema import Recipe, SftSettings
from rl.sft_data import FORMAT_VERSION
from rollout.dialogue import Dialogue, Message, assistant, system_turn, user
from rollout.drops import DropWatch
from rollout.episodes import Episode, EpisodeSeeds, mean, mean_info, undropped
from rollout.groups import group_seeds
from rollout.playground import Playground

_AT_ONCE = 64  # Each episode in progress has an instance of the environment.

log = logging.getLogger("nibble")


def teacher_episodes(
    demonstrate: Callable[[Sequence[EpisodeSeeds]], list[Episode]], count: int, seed: int
) -> Sequence[Episode]:
    episodes = undropped(demonstrate([group_seeds(1, seed, "teacher", number)[0] for number in range(count)]))
    for reason, key in (("token_budget", "trainer.token_budget"), ("episode_tokens", "rollout.max_episode_tokens")):
        if cut := sum(episode.stop_reason == reason for episode in episodes):
            log.warning(f"{cut} of the teacher's episodes were ended early, at {key}")
    success = mean_info(episodes).get("is_success")
    log.info(
        f"recorded {sum(len(episode.turns) for episode in episodes)} turns in {len(episodes)} episodes of the teacher, "
        f"with a mean reward of {mean([episode.reward for episode in episodes]):.3g}"
        + ("" if success is None else f", and {success:.0%} successes")
    )
    return episodes


def write_demonstrations(recipe: Recipe, out: Path, count: int | None) -> None:
    """It needs the tokenizer, so that every row fits the recipe's limits, and no weights."""
    import envs  # noqa: F401  Registers them.

    if recipe.env is None:
        raise InputError("there is no teacher to record: set env.id")
    if out.exists() or not out.parent.is_dir():
        raise InputError(f"cannot write to {out}: name a new file in a folder that exists")
    dialogue = Dialogue(find_tokenizer(recipe.model.base), recipe.chat)
    playground = Playground(recipe.env, dialogue, recipe.rollout, recipe.trainer.token_budget)

    def demonstrate(seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        shares = itertools.batched(seeds, _AT_ONCE, strict=False)
        played = [episode for share in shares for episode in playground.demonstrate(share)]
        return DropWatch(recipe.rollout.max_dropped).checked(played, "recording the teacher")

    draft = out.with_name(f".{out.name}.partial")
    try:
        with draft.open("w", encoding="utf-8") as file:  # Before the recording, which can take hours.
            count = count or (recipe.sft or SftSettings()).teacher_episodes
            for episode in teacher_episodes(demonstrate, count, recipe.seed):
                for messages in _conversations(episode, recipe.rollout.history):
                    file.write(json.dumps({"messages": messages, "format_version": FORMAT_VERSION}) + "\n")
        draft.rename(out)
    except OSError as error:
        raise InputError(f"cannot write to {out} ({error.strerror}): choose another place") from None
    finally:
        draft.unlink(missing_ok=True)


def _conversations(episode: Episode, history: int | Literal["all"]) -> Iterator[list[Message]]:
    """Each reply carries a loss once, after the turns that the policy would be shown."""
    turns = episode.turns
    shown = len(turns) if history == "all" else min(history + 1, len(turns))
    for first in range(len(turns) - shown + 1):
        messages = system_turn(episode.system)
        for number, turn in enumerate(turns[first : first + shown], start=1):
            is_repeated = first > 0 and number < shown
            messages += [user(turn.observation), assistant(turn.action) | ({"weight": 0} if is_repeated else {})]
        yield messages
