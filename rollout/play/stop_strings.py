"""Stop strings, for engines that see only ids."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from nibble.core.messages import Ids
from nibble.core.seeds import derive_seed
from nibble.rollout.engines.interface import Generate, Reply, Request

_FIRST_PIECE = 64


HasStopped = Callable[[Ids], bool]


def sample_until(generate: Generate, requests: Sequence[Request], tests: Sequence[HasStopped]) -> list[Reply]:
    """Each reply up to the token that completes a stop string. It is sampled in pieces, each as long as all before."""
    replies = [Reply((), (), truncated=True)] * len(requests)
    going_on = list(range(len(requests)))
    while going_on:
        for at, more in zip(going_on, generate([_rest(requests[at], replies[at]) for at in going_on]), strict=True):
            so_far = replies[at]
            ids, logprobs, routes = so_far.ids + more.ids, so_far.logprobs + more.logprobs, so_far.routes + more.routes
            replies[at] = Reply(ids, logprobs, more.truncated, routes, so_far.supports + more.supports)
            if tests[at](ids):
                replies[at] = _stopped(requests[at], replies[at], tests[at])
        going_on = [at for at in going_on if replies[at].truncated and len(replies[at].ids) != requests[at].max_tokens]
    return replies


def _rest(request: Request, reply: Reply) -> Request:
    """For the next piece."""
    assert request.max_tokens
    if not reply.ids:
        return replace(request, max_tokens=min(_FIRST_PIECE, request.max_tokens))
    prompt, seed = request.prompt + reply.ids, derive_seed(request.seed, "piece", len(reply.ids))
    routes_from = None if request.routes_from is None else len(prompt) - 1
    return Request(prompt, seed, routes_from, min(len(reply.ids), request.max_tokens - len(reply.ids)))


def _stopped(request: Request, reply: Reply, has_stopped: HasStopped) -> Reply:
    length = 1 + bisect_left(range(1, len(reply.ids)), True, key=lambda count: has_stopped(reply.ids[:count]))
    routed = len(request.prompt) - 1 - (request.routes_from or 0)
    routes = reply.routes[: len(reply.routes) // (routed + len(reply.ids)) * (routed + length)]
    return Reply(reply.ids[:length], reply.logprobs[:length], False, routes, reply.supports[:length])
