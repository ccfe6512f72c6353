"""A loss function of the user's, held to what the trainer needs of it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from nibble.core.errors import InputError
from nibble.core.user.failures import CallFailed, guarded
from nibble.core.user.functions import UserFunction, find_function
from nibble.trainer.objectives import Tokens

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class UserLoss:
    """A `Loss` that each rank finds by its name, `file.py:function`."""

    name: str

    def __call__(self, tokens: Tokens) -> dict[str, Tensor]:
        import torch

        function = _found(self.name)
        # It may change them in place. Every rank calls it, so they must all draw the same random numbers.
        copies = Tokens(*(getattr(tokens, field.name).clone() for field in fields(Tokens)))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash(tuple(tokens.engine_logprobs.tolist())))
            try:
                values = guarded(lambda: function.run(copies))
            except CallFailed as error:
                raise InputError(f"{function.title} failed, so mend it: {error.failure}") from None
        if flaw := _flaw_of(values, tokens):
            raise InputError(f"{function.title} {flaw}")
        return {"loss": values}

    def check(self) -> None:
        """On made-up tokens: before a step's first update, and after it."""
        import torch

        _found.cache_clear()  # A notebook may be trying a mended file.
        lengths, generator = torch.tensor([1, 5, 3, 4]), torch.Generator().manual_seed(0)
        episode = torch.arange(len(lengths)).repeat_interleave(lengths)
        logprobs, entropies, shifts = torch.rand(3, len(episode), generator=generator)
        tokens = Tokens(
            logprobs=(-3 * logprobs).requires_grad_(),
            entropies=entropies,
            old_logprobs=-3 * logprobs,
            engine_logprobs=-3.01 * logprobs,
            reference_logprobs=-2.9 * logprobs,
            teacher_logprobs=-2.8 * logprobs,
            advantages=torch.tensor([1.2, -0.8, 0.0, -0.4])[episode],
            episode=episode,
            episode_tokens=lengths[episode].float(),
            mean_episode_tokens=lengths.float().mean().expand(len(episode)),
        )
        cases = tokens, replace(tokens, old_logprobs=tokens.old_logprobs * (0.8 + 0.4 * shifts))
        if not any([_gradient(self(case)["loss"], case).any() for case in cases]):
            title = _found(self.name).title
            raise InputError(f"{title} has a gradient of zero, so nothing would be learnt: use tokens.logprobs in it")


@functools.cache
def _found(name: str) -> UserFunction:
    """Once, so that editing the file does not change a run that is under way."""
    return find_function(name, "loss function")


def _flaw_of(values: Any, tokens: Tokens) -> str | None:
    import torch

    if not isinstance(values, torch.Tensor) or values.shape != tokens.logprobs.shape:
        found = f"the shape {list(values.shape)}" if isinstance(values, torch.Tensor) else f"a {type(values).__name__}"
        return f"returned {found} for {len(tokens.logprobs)} tokens: return a value for each, and nibble takes the mean"
    if not values.requires_grad:
        return "returned values with no gradient: compute them from tokens.logprobs in torch, without detaching that"
    if not tokens.logprobs.isfinite().all():  # The policy's fault, which the loop reports.
        return None
    for what, tensor in (("a value", values), ("a gradient", _gradient(values, tokens))):
        if len(wrong := (~tensor.isfinite()).nonzero()):
            at = int(wrong[0])
            given = ", ".join(f"{field.name} {getattr(tokens, field.name)[at].item():.4g}" for field in fields(Tokens))
            return f"has {what} of {tensor[at].item()} for a token with {given}: guard its divisions, roots and logs"
    return None


def _gradient(values: Tensor, tokens: Tokens) -> Tensor:
    import torch

    return torch.autograd.grad(values.sum(), tokens.logprobs, retain_graph=True, materialize_grads=True)[0]
