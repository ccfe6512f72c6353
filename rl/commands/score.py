"""`nibble score`: log-probabilities from the trainer's model, or from the engine's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from nibble.core.errors import InputError
from nibble.core.jsonl import token_ids
from nibble.core.messages import Ids
from nibble.core.tables import open_table
from nibble.policy.base.prepare import prepare_base
from nibble.policy.base.source import find_source
from nibble.policy.lora.warm_start import check_adapter
from nibble.rl.cluster.process import prepare_model_process
from nibble.rl.commands.check import check_engine
from nibble.rl.recipe.job import playing_job
from nibble.rl.recipe.schema import Recipe
from nibble.rl.store.run_folder import nearest_folder
from nibble.rollout.engines.kinds import make_engine
from nibble.rollout.engines.sglang.server_setup import ServerSetup


def score(typed: Recipe, tokens: Path, side: Literal["trainer", "engine"]) -> Iterator[list[float]]:
    """For each line of `tokens`, the log-probability of every token after the first."""
    prepare_model_process(use_gpu=typed.model.device != "cpu")
    job = playing_job(typed, Path(start).expanduser().absolute() if (start := typed.model.warm_start) else None)
    recipe, model = job.recipe, job.model
    vocabulary = find_source(model.base, model.layers).anatomy().config["vocab_size"]
    sequences: Sequence[Ids] = list(open_table(tokens, rereads=False).each(lambda row: token_ids(row, vocabulary)))
    check_adapter(model)
    if side == "trainer" and recipe.trainer.ranks > 1:
        from nibble.rl.cluster.startup import start_trainer

        prepare_base(model)
        with ExitStack() as stack:
            scores = start_trainer(stack, job, nearest_folder(recipe.run_dir)).score(sequences)
        yield from scores
        return
    from nibble.policy.devices import model_device

    if model.device == "cuda" and model_device().type != "cuda":
        raise InputError("model.device is cuda, and torch sees no GPU here: set model.device=cpu")
    if side == "trainer":
        from nibble.trainer.trainer import Trainer

        yield from Trainer(model, recipe.trainer, recipe.seed).score(sequences)
        return
    model = model.changed(device=model_device().type)
    check_engine(model, recipe.rollout, recipe.plan.gpu, recipe.trainer.token_budget)
    with closing(make_engine(model, recipe.rollout, ServerSetup(), max(map(len, sequences), default=1))) as engine:
        if model.adapter:
            engine.load_stored(model.adapter)
        yield from (engine.score(ids, str(model.adapter) if model.adapter else None) for ids in sequences)
