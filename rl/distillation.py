"""Scoring the policy's tokens with a frozen policy: a teacher, or the KL term's reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, batched

import numpy as np

from nibble.core.errors import CheckFailed
from nibble.core.messages import Sample
from nibble.rollout.fleet.teacher import TeacherEngines
from nibble.trainer.interface import PassResult, TrainerApi


def with_teacher(
    samples: Sequence[Sample], trainer: TrainerApi, engines: TeacherEngines | None, temperature: float, parts: int = 1
) -> list[Sample]:
    """With `teacher_logprobs`, from `engines`, or else from the adapter that the trainer holds for that."""
    if engines:
        scores = np.array(engines.score([Sample(sample.ids, sample.targets) for sample in samples]))
        if temperature != 1 or any(sample.supports for sample in samples):
            # An engine scores at temperature 1 among all tokens, so the policy is compared with it in that way too.
            scores -= in_parts(trainer.forward, [replace(sample, supports=()) for sample in samples], parts)
            scores += in_parts(partial(trainer.forward, temperature=temperature), samples, parts)
    else:
        unrouted = [replace(sample, routes=b"") for sample in samples]  # The teacher chooses its own experts.
        scores = in_parts(partial(trainer.teacher_forward, temperature=temperature), unrouted, parts)
    if np.isnan(scores).any():
        raise CheckFailed("the teacher's log-probabilities are NaN: check the weights that dapo.teacher names")
    each = zip(samples, by_sample(scores, samples), strict=True)
    return [replace(sample, teacher_logprobs=tuple(own.tolist())) for sample, own in each]


def in_parts(forward: Callable[[Sequence[Sample]], PassResult], samples: Sequence[Sample], parts: int) -> np.ndarray:
    """Every target's log-probability. A part is a minibatch's worth of neighbours, so it needs no more memory."""
    shares = batched(samples, math.ceil(len(samples) / parts), strict=False) if samples else [()]
    return np.concatenate([forward(share).logprobs for share in shares])


def by_sample(logprobs: np.ndarray, samples: Sequence[Sample]) -> list[np.ndarray]:
    return np.split(logprobs, list(accumulate(len(sample.targets) for sample in samples)))[:-1]
