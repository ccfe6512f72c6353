"""What is sent to SGLang's `/generate`, and the checks on what comes back."""

import base64
import math
import operator
from typing import Any

import numpy as np

from nibble.core.errors import CheckFailed, Collapsed
from nibble.core.messages import Ids
from nibble.policy.base.checkpoint import Base
from nibble.rollout.engines.interface import Reply, Request, Sampling

# Or the base's generation config would set them. SGLang's usual log-probabilities are from before any is applied.
_WHOLE_DISTRIBUTION = {
    **{"top_p": 1.0, "top_k": -1, "min_p": 0.0, "min_new_tokens": 0},
    **{"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
}


_SUPPORT_OPTIONS = ("return_sampling_mask", "return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64")


def generation_body(request: Request, sampling: Sampling) -> dict[str, Any]:
    parameters = _WHOLE_DISTRIBUTION | {
        "temperature": sampling.temperature,
        "max_new_tokens": request.max_tokens or sampling.max_tokens,
        "stop_token_ids": sorted(sampling.stop_ids),
        "sampling_seed": request.seed,
    }
    body = {"input_ids": request.prompt, "sampling_params": parameters, "return_logprob": True}
    if sampling.most_kept:
        parameters |= {"top_p": sampling.top_p, "top_k": sampling.most_kept}
        body |= dict.fromkeys(_SUPPORT_OPTIONS, True)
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
    limit = request.max_tokens or sampling.max_tokens
    if len(ids) != min([*stops, limit]) or isinstance(meta["finish_reason"].get("matched"), str):
        raise CheckFailed(
            f"a reply ended after {len(ids)} tokens for the reason {meta['finish_reason']}, and should end at its "
            f"first stop token or after {limit}"
        )
    supports: tuple[bytes, ...] = ()
    if sampling.most_kept:
        logprobs, supports = _read_supports(meta, ids)
    if request.routes_from is None:
        return Reply(ids, logprobs, not stops, supports=supports)
    tokens = len(request.prompt) + len(ids) - 1 - request.routes_from
    return Reply(ids, logprobs, not stops, read_routes(answer, tokens, base), supports)


def _read_supports(meta: dict[str, Any], ids: Ids) -> tuple[tuple[float, ...], tuple[bytes, ...]]:
    """Each token's log-probability within its support, and that support."""

    def array(name: str, dtype: type) -> np.ndarray:
        return np.frombuffer(base64.b64decode(meta.get(f"output_token_sampling_{name}_b64") or ""), dtype)

    logprobs = array("logprobs_flat", np.float32)
    supports = np.split(array("mask_flat", np.int32), array("mask_row_lengths", np.int32).cumsum())[:-1]
    if not len(ids) == len(logprobs) == len(supports) or not all(map(operator.contains, supports, ids)):
        raise CheckFailed(
            "the server did not say which tokens it chose among: use the SGLang that nibble pins, or set "
            "rollout.top_p=1 and rollout.top_k=null"
        )
    return tuple(logprobs.tolist()), tuple(support.tobytes() for support in supports)


def _logprobs(entries: list[list[Any]], ids: Ids) -> tuple[float, ...]:
    if tuple(entry[1] for entry in entries) != ids:
        raise CheckFailed("the server gave log-probabilities for other tokens than those of its answer")
    if not all(entry[0] is not None and math.isfinite(entry[0]) for entry in entries):
        raise Collapsed("the engine's logits are not finite: lower the stage's lr")
    return tuple(entry[0] for entry in entries)


def read_routes(answer: dict[str, Any], tokens: int, base: Base) -> bytes:
    shape = tokens, base.config.num_hidden_layers, base.anatomy.top_k  # Dense layers have rows too.
    chosen = np.frombuffer(base64.b64decode(answer["meta_info"].get("routed_experts") or ""), np.int32)
    if chosen.size != math.prod(shape):
        raise CheckFailed(
            f"the server gave {chosen.size} routed experts, where {list(shape)} were expected: "
            "start it with --enable-return-routed-experts, or set rollout.routing_replay=false"
        )
    layers = sorted(base.anatomy.routed)
    # Sorted, because the trainer computes equal samples once.
    return np.sort(chosen.reshape(shape)[:, layers]).astype(np.uint16).tobytes()
