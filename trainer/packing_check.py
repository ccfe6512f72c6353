"""Showing at start-up that packing changes nothing: a token sees its own sample, and no other.

The embedded engine runs the same layers as the trainer, so it cannot be relied on to show such a fault.
"""

from typing import Any

import torch
from torch import Tensor

from nibble.core.errors import CheckFailed
from nibble.core.messages import Ids, Sample
from nibble.core.seeds import derive_seed
from nibble.trainer.batching import MIN_SHARED
from nibble.trainer.model.language_model import LanguageModel
from nibble.trainer.objectives import Tokens
from nibble.trainer.parallel.process_group import sum_over_ranks
from nibble.trainer.passes import Passes

_OWN_TOKENS = 8
_LENGTH = MIN_SHARED + _OWN_TOKENS
# In bf16, rounding alone moves a small pretrained model's scores of random ids by 0.06, and a deep MoE's by more.
_GAPS = {torch.float32: 1e-3, torch.bfloat16: 1.0}
_LEAK = 1e-3
_DRAWS = 4
"""A tie between two experts can spoil a draw. A fault spoils them all."""
_MEND = "so a layer lets one sample see another: install the transformers that nibble pins, or report this bug"


def check_packing(model: LanguageModel, passes: Passes, words: int, replicas: int) -> None:
    """`replicas` is the number of data-parallel ranks, each of which gets a pack."""
    for draw in range(_DRAWS):
        samples = [sample for replica in range(replicas) for sample in _samples(words, draw, replica)]
        one_pack = _LENGTH * len(samples)
        if not draw and (leak := _leak(model, passes, samples, one_pack)) > _LEAK:
            raise CheckFailed(f"in a pack, {leak:.2g} of a sample's gradient reaches its neighbours' tokens, {_MEND}")
        with torch.no_grad():
            packed, plain = (passes.run(samples, _of_the_even, 1.0, tokens).logprobs for tokens in (one_pack, _LENGTH))
        if (gap := float(abs(packed - plain).mean())) <= _GAPS[model.config.params_dtype]:
            return
    raise CheckFailed(f"samples' log-probabilities differ by {gap:.2g} between one pack and several, {_MEND}")


def _samples(words: int, *draw: int) -> list[Sample]:
    """Three that share a prefix, and two that do not. A sample's own ids are all odd, or all even."""

    def ids(count: int, parity: int, *key: int) -> Ids:
        return tuple(2 * (derive_seed("probe", *draw, *key, i) % (words // 2)) + parity for i in range(count))

    # By their first ids, the even one lies between the other two.
    own = {(*ids(MIN_SHARED, 0), n, *ids(_OWN_TOKENS, n % 2, n)): n for n in (1, 2, 3)}
    own |= {ids(_LENGTH + 1, n % 2, n): n for n in (4, 5)}
    targets = tuple(range(MIN_SHARED + 1, _LENGTH + 1))
    return [Sample(tokens, targets, advantage=1.0 - n % 2) for tokens, n in own.items()]


def _of_the_even(tokens: Tokens) -> dict[str, Tensor]:
    return {"loss": -tokens.advantages * tokens.logprobs}


def _leak(model: LanguageModel, passes: Passes, samples: list[Sample], token_budget: int) -> float:
    """The even samples' gradient at odd ids, over that at even ones. It is 0 however the model rounds."""
    embedded: list[tuple[Tensor, Any]] = []

    def note(embedding: Any, inputs: tuple[Tensor], rows: Tensor) -> Tensor:
        embedded.append((inputs[0], rows.detach().requires_grad_()))
        return embedded[-1][1]

    hooks = [model.body.embed_tokens.register_forward_hook(note)] if model.pre_process else []
    try:
        passes.run(samples, _of_the_even, 1.0, token_budget)
    finally:
        for hook in hooks:
            hook.remove()
    squares = torch.zeros(2, device=next(model.parameters()).device)
    for ids, rows in embedded:
        squares.index_add_(0, ids.flatten() % 2, rows.grad.float().square().sum(-1).flatten())
    even, odd = sum_over_ranks(squares).sqrt()
    return float(odd / even)
