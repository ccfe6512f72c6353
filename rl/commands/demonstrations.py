"""Recording the environment's teacher, for SFT in the same run or as a file of messages."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal

from nibble.core.errors import InputError
from nibble.core.progress import log
from nibble.core.turns import with_system
from nibble.policy.base.source import find_tokenizer
from nibble.policy.chat.template import ChatTemplate, Message
from nibble.rl.data.sft_rows import FORMAT_VERSION
from nibble.rl.recipe.schema import Recipe, SftSettings
from nibble.rollout.play.drops import DropWatch
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, mean_info, unfailed
from nibble.rollout.play.groups import group_seeds
from nibble.rollout.play.runner import EpisodeRunner


def teacher_episodes(
    demonstrate: Callable[[Sequence[EpisodeSeeds]], list[Episode]], count: int, seed: int
) -> Sequence[Episode]:
    episodes = unfailed(demonstrate([group_seeds(1, seed, "teacher", number)[0] for number in range(count)]))
    for reason, key in (("token_budget", "trainer.token_budget"), ("episode_tokens", "rollout.max_episode_tokens")):
        if cut := sum(episode.stop_reason == reason for episode in episodes):
            log.warning(f"{cut} of the teacher's episodes were ended early, at {key}")
    success = mean_info(episodes).get("is_success")
    log.info(
        f"recorded {sum(len(episode.turns) for episode in episodes)} turns in {len(episodes)} episodes of the teacher, "
        f"with a mean reward of {fmean([episode.reward for episode in episodes]):.3g}"
        + ("" if success is None else f", and {success:.0%} successes")
    )
    return episodes


def write_demonstrations(recipe: Recipe, out: Path, count: int | None) -> None:
    """It needs the tokenizer, so that every row fits the recipe's limits, and no weights."""

    if not (recipe.env and recipe.env.id):
        raise InputError("there is no teacher to record: set env.id")
    if out.exists() or not out.parent.is_dir():
        raise InputError(f"cannot write to {out}: name a new file in a folder that exists")
    template = ChatTemplate(find_tokenizer(recipe.model.base), recipe.chat)
    runner = EpisodeRunner(recipe.env, template, recipe.rollout, recipe.trainer.token_budget)

    def demonstrate(seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        return DropWatch(recipe.rollout.max_dropped).checked(runner.demonstrate(seeds), "recording the teacher")

    draft = out.with_name(f".{out.name}.partial")
    try:
        with draft.open("w", encoding="utf-8") as file:  # Before the recording, which can take hours.
            count = count or (recipe.sft or SftSettings()).teacher_episodes
            for episode in teacher_episodes(demonstrate, count, recipe.seed):
                for messages in _conversations(episode, recipe.rollout.history):
                    row = {"messages": messages, "keep_history": True, "format_version": FORMAT_VERSION}
                    row |= {"tools": episode.tools} if episode.tools else {}
                    file.write(json.dumps(row) + "\n")
        draft.rename(out)
    except OSError as error:
        raise InputError(f"cannot write to {out} ({error.strerror}): choose another place") from None
    finally:
        runner.close()
        draft.unlink(missing_ok=True)


def _conversations(episode: Episode, history: int | Literal["all"]) -> Iterator[list[Message]]:
    """Each reply carries a loss once, after the turns that the policy would be shown."""
    turns = episode.turns
    shown = len(turns) if history == "all" or episode.tools else min(history + 1, len(turns))
    for first in range(len(turns) - shown + 1):
        messages: list[Message] = []
        for number, turn in enumerate(turns[first : first + shown], start=1):
            is_repeated = first > 0 and number < shown
            messages += [*turn.shown, turn.said | ({"weight": 0} if is_repeated else {})]
        yield with_system(episode.system, messages)
