"""Reading the files of `nibble/Prompts-v0` in the driver, so that a bad one shows before any model loads."""

import functools
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from policy.errors import InputError
from policy.source import find_tokenizer
from rl.schema import Recipe
from rollout.dialogue import Dialogue, system_turn, user

if TYPE_CHECKING:
    from envs.prompts.task import Task

_SLACK = 64  # Tokens, for the frame of a row's own system turn.

log = logging.getLogger("nibble")


def is_prompts(env_id: str) -> bool:
    """Gymnasium also takes an id with a module before it, or with no version."""
    return env_id.rpartition(":")[2].removesuffix("-v0") == "nibble/Prompts"


def check_prompts(env_args: Mapping[str, Any], eval_args: Mapping[str, Any]) -> None:
    training, held_out = _task_of(env_args, "env.args"), _task_of({**env_args, **eval_args}, "eval.args")
    if eval_args.get("data", env_args["data"]) == env_args["data"]:
        return
    seen = {row["prompt"] for row in training.rows}
    if leaked := [row["prompt"] for row in held_out.rows if row["prompt"] in seen]:
        _warn_once(
            f"{len(leaked):,} of the {len(held_out.rows):,} prompts in {eval_args['data']} are also in "
            f"{env_args['data']}, such as {leaked[0]!r:.80}, so they are not held out: remove them from one file"
        )


def check_prompt_lengths(recipe: Recipe) -> None:
    """One that is too long would stop the run at whichever step drew it."""
    if not (recipe.env and recipe.plays and is_prompts(recipe.env.id)):
        return
    dialogue = Dialogue(find_tokenizer(recipe.model.base), recipe.chat)
    longest = recipe.trainer.token_budget - recipe.rollout.max_tokens

    def length(system: str, prompt: str) -> int:
        return len(dialogue.opening([*system_turn(system), user(prompt)]))

    frame = max(length("", "."), length(".", ".") if dialogue.system else 0) + _SLACK
    for args in (recipe.env.args, recipe.env.args | recipe.eval.args):
        for row in _task_of(args, "env.args").rows:
            texts = dialogue.system_with(row.get("system")), row["prompt"]
            may_be_long = frame + len("".join(texts).encode()) > longest  # A token has at least a byte.
            if may_be_long and (tokens := length(*texts)) > longest:
                raise InputError(
                    f"in {args['data']}, the prompt {row['prompt']!r:.80} has {tokens:,} tokens, and with "
                    f"rollout.max_tokens it passes trainer.token_budget by {tokens - longest:,}: "
                    "remove it, or raise the budget"
                )


def _task_of(args: Mapping[str, Any], key: str) -> "Task":
    from envs.prompts.task import load_task  # `import nibble` must work beside a user's own `envs`.

    if unknown := sorted(args.keys() - {"data", "reward"}):
        raise InputError(f"{key}.{unknown[0]} means nothing to nibble/Prompts-v0: give only data and reward")
    if missing := sorted({"data", "reward"} - args.keys()):
        raise InputError(
            f"nibble/Prompts-v0 needs {key}.{missing[0]}: set data to a JSONL file, and reward to path/to/file.py:name"
        )
    return load_task(args["data"], args["reward"])


@functools.cache
def _warn_once(message: str) -> None:
    """A command resolves its recipe several times."""
    log.warning(message)
