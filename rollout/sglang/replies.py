"""What is sent to SGLang's `/generate`, and the checks on what comes back."""

import base64
import math
from typing import Any

import numpy as np

from policy.base import Base
from policy.errors import CheckFailed, Collapsed
from policy.messages import Ids
from policy.names import layer_of
from rollout.engine import Reply, Request, Sampling

# The ratio is between whole distributions. SGLang reports log-probabilities from before any of these is applied.
_WHOLE_DISTRIBUTION = {
    **{"top_p": 1.0, "top_k": -1, "min_p": 0.0, "min_new_tokens": 0},
    **{"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
}


def generation_body(request: Request, sampling: Sampling) -> dict[str, Any]:
    parameters = _WHOLE_DISTRIBUTION | {
        "temperature": sampling.temperature,
        "max_new_tokens": sampling.max_tokens,
        "stop_token_ids": sorted(sampling.stop_ids),
        "sampling_seed": request.seed,
    }
    body = {"input_ids": request.prompt, "sampling_params": parameters, "return_logprob": True}
    if request.routes_from is not None:
        body |= {"return_routed_experts": True, "routed_experts_start_len": request.routes_from}
    return body


def scoring_body(ids: Ids, start: int, with_routes: bool = False) -> dict[str, Any]:
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    # The first entry has no log-probability.
    return body | {"logprob_start_len": start - 1, "return_routed_experts": with_routes}


def read_scores(answer: dict[str, Any], ids: Ids, start: int, vocabulary: int) -> list[float]:
    # SGLang scores the last id rightly, and calls it 0.
    named = tuple(token % (vocabulary - 1) for token in ids[start:])
    return list(_logprobs(answer["meta_info"]["input_token_logprobs"][1:], named))


def read_reply(answer: dict[str, Any], request: Request, sampling: Sampling, base: Base) -> Reply:
    meta, ids = answer["meta_info"], tuple(answer["output_ids"])
    if meta["prompt_tokens"] != len(request.prompt):
        raise CheckFailed(f"the server read {meta['prompt_tokens']} tokens of a prompt of {len(request.prompt)}")
    logprobs = _logprobs(meta["output_token_logprobs"], ids)
    stops = [at for at, token in enumerate(ids, 1) if token in sampling.stop_ids]
    if len(ids) != min([*stops, sampling.max_tokens]) or isinstance(meta["finish_reason"].get("matched"), str):
        raise CheckFailed(
            f"a reply ended after {len(ids)} tokens for the reason {meta['finish_reason']}, and should end at its "
            f"first stop token or after {sampling.max_tokens}"
        )
    if request.routes_from is None:
        return Reply(ids, logprobs, not stops)
    tokens = len(request.prompt) + len(ids) - 1 - request.routes_from
    return Reply(ids, logprobs, not stops, read_routes(answer, tokens, base))


def _logprobs(entries: list[list[Any]], ids: Ids) -> tuple[float, ...]:
    if tuple(entry[1] for entry in entries) != ids:
        raise CheckFailed("the server gave log-probabilities for other tokens than those of its answer")
    if not all(entry[0] is not None and math.isfinite(entry[0]) for entry in entries):
        raise Collapsed("the engine's logits are not finite: lower the stage's lr")
    return tuple(entry[0] for entry in entries)


def read_routes(answer: dict[str, Any], tokens: int, base: Base) -> bytes:
    shape = tokens, base.config.num_hidden_layers, base.config.num_experts_per_tok  # Dense layers have rows too.
    chosen = np.frombuffer(base64.b64decode(answer["meta_info"].get("routed_experts") or ""), np.int32)
    if chosen.size != math.prod(shape):
        raise CheckFailed(
            f"the server gave {chosen.size} routed experts, where {list(shape)} were expected: "
            "start it with --enable-return-routed-experts, or set rollout.routing_replay=false"
        )
    layers = sorted({layer_of(name) or 0 for name, size in base.shapes.items() if len(size) == 3})
    # Sorted, because the trainer computes equal samples once.
    return np.sort(chosen.reshape(shape)[:, layers]).astype(np.uint16).tobytes()
