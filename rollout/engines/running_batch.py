"""The embedded engine's scheduler. Requests join and leave between passes, in an order that no timing changes."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from nibble.core.seeds import SEED_LIMIT, derive_seed
from nibble.policy.layers.cached import KeyStore, Span, States
from nibble.rollout.engines import sampler
from nibble.rollout.engines.interface import Pause, Reply, Request, Sampling
from nibble.rollout.engines.prefix_cache import ID_BYTES, Entry, PrefixCache

MAX_BATCH = 256
MAX_PREFILL_TOKENS = 8192
"""Of the prompts in one pass. A prompt that is longer still has a pass to itself."""
LEAST_ENTRIES = 8
"""The cache keeps a sequence for each request of the largest call, and at least so many."""
ROUTES = "routes"
"""The store's name for the experts of each token: int16 `[layers, top_k]`."""

Forward = Callable[[KeyStore, Sequence[Span], list[int]], Tensor]
"""Takes the spans' new ids, end to end. Gives the logits after each span."""


@dataclass(eq=False)
class _Decoding:
    request: Request
    sampling: Sampling
    ids: array
    """The prompt, and what has been sampled."""
    slots: np.ndarray
    """For the first `stored` of those, with room for the rest."""
    stored: int = 0
    states: States = field(default_factory=dict)
    logprobs: list[float] = field(default_factory=list)
    supports: list[bytes] = field(default_factory=list)
    reply: Reply | None = None

    @staticmethod
    def of(request: Request, sampling: Sampling) -> "_Decoding":
        tokens = len(request.prompt) + (request.max_tokens or sampling.max_tokens) - 1  # The last is never read.
        return _Decoding(request, sampling, array("i", request.prompt), np.empty(tokens, np.int64))

    @property
    def span(self) -> Span:
        return Span(self.slots[: len(self.ids)], len(self.ids) - self.stored, self.states)


class RunningBatch:
    """It serves one version of the weights. After an error it must not be used again."""

    def __init__(self, forward: Forward, is_recurrent: bool, cache_tokens: int) -> None:
        """A prompt waits while it would take the cache past `cache_tokens`, unless nothing else runs."""
        self._forward, self._is_recurrent, self._cache_tokens = forward, is_recurrent, cache_tokens
        self._store, self._cache, self._entries = KeyStore(), PrefixCache(is_recurrent), LEAST_ENTRIES
        self._asked: dict[tuple[Request, Sampling], _Decoding] = {}
        self._waiting: deque[_Decoding] = deque()
        self._running: list[_Decoding] = []

    def advance(self, requests: Sequence[Request], sampling: Sampling, pause: Pause) -> list[Reply | None]:
        keys, new = [(request, sampling) for request in requests], []
        for key in keys:
            if key not in self._asked:
                new.append(self._asked.setdefault(key, _Decoding.of(*key)))
        asked, self._entries = [self._asked[key] for key in keys], max(self._entries, min(len(keys), MAX_BATCH))
        # Those with most in the cache go first, before the others need its room. Equal prompts stay together.
        self._waiting += sorted(new, key=lambda one: (-len(self._known(one).slots), one.ids))
        passes = 0
        while (ended := sum(one.reply is not None for one in asked)) < len(asked) and not pause(ended, passes):
            self._step()
            passes += 1
        for key, one in zip(keys, asked, strict=True):
            if one.reply:
                self._asked.pop(key, None)
        return [one.reply for one in asked]

    def _step(self) -> None:
        for one, slot in zip(self._running, self._allocate(len(self._running)), strict=True):
            one.slots[one.stored] = slot
        leaders, rows = list(self._running), list(range(len(self._running)))
        self._admit(leaders, rows)
        self._store.slots = self._cache.size
        ids = [token for one in leaders for token in one.ids[one.stored :]]
        logits = self._forward(self._store, [one.span for one in leaders], ids)
        for one, row in zip(self._running, rows, strict=True):
            one.stored, one.states = len(one.ids), dict(leaders[row].states)
        for sampling in {one.sampling: None for one in self._running}:
            own = [at for at, one in enumerate(self._running) if one.sampling == sampling]
            _sample([self._running[at] for at in own], sampling, logits, [rows[at] for at in own])
        for one in self._running:
            if (is_stopped := one.ids[-1] in one.sampling.stop_ids) or one.stored == len(one.slots):
                self._finish(one, is_stopped)
        self._running = [one for one in self._running if not one.reply]

    def _admit(self, leaders: list[_Decoding], rows: list[int]) -> None:
        """Each of `leaders` has a span in the pass. `rows` says whose logits each running request reads."""
        decoding, prefill = len(leaders), 0
        while self._waiting and len(self._running) < MAX_BATCH:
            one = self._waiting[0]
            length = len(one.ids)
            if len(leaders) > decoding and one.ids == leaders[-1].ids:
                one.slots[:length] = leaders[-1].slots[:length]
                self._cache.hold(one.slots[:length])
            else:
                known = self._known(one)
                new = length - len(known.slots)
                if (prefill and prefill + new > MAX_PREFILL_TOKENS) or not self._make_room(known, new):
                    return
                one.stored, one.states, prefill = len(known.slots), dict(known.states), prefill + new
                one.slots[: one.stored], one.slots[one.stored : length] = known.slots, self._allocate(new)
                if not self._is_recurrent:  # A layer stores all its new keys before it reads any.
                    self._cache.keep(one.ids.tobytes(), Entry(one.slots[:length], {}))
                leaders.append(one)
            self._running.append(self._waiting.popleft())
            rows.append(len(leaders) - 1)

    def _known(self, one: _Decoding) -> Entry:
        """The last token always goes through the model, for its logits."""
        return self._cache.find(one.ids.tobytes()[:-ID_BYTES])

    def _make_room(self, known: Entry, new: int) -> bool:
        """If there is room for so many `new` tokens, the caller holds what is `known`."""
        self._cache.hold(known.slots)
        self._cache.trim(slots=self._cache_tokens - new)
        if self._running and self._cache.used + new > self._cache_tokens:
            self._cache.release(known.slots)
            return False
        return True

    def _allocate(self, count: int) -> list[int]:
        if self._cache.used + count <= self._cache.size:
            return self._cache.allocate(count, 0)
        to_sample = sum(len(one.slots) - len(one.ids) for one in self._running)
        return self._cache.allocate(count, max(self._cache_tokens, self._cache.used + count + to_sample))

    def _finish(self, one: _Decoding, is_stopped: bool) -> None:
        slots, first, routes = one.slots[: one.stored], one.request.routes_from, b""
        if first is not None and (chosen := self._store.tensors.get(ROUTES)) is not None:
            routes = chosen[torch.from_numpy(slots[first:]).to(chosen.device)].cpu().numpy().tobytes()
        ids = tuple(one.ids[len(one.request.prompt) :])
        one.reply = Reply(ids, tuple(one.logprobs), not is_stopped, routes, tuple(one.supports))
        self._cache.keep(one.ids[:-1].tobytes(), Entry(slots, one.states))
        self._cache.release(slots)
        self._cache.trim(entries=self._entries)
        one.states = {}


def _sample(running: Sequence[_Decoding], sampling: Sampling, logits: Tensor, rows: list[int]) -> None:
    if sampling.most_kept:
        logits, kept_ids = sampler.within_supports(logits, sampling)
        for one, row in zip(running, rows, strict=True):
            one.supports.append(kept_ids[row])
    uniforms = [derive_seed(one.request.seed, len(one.logprobs) + 1) / SEED_LIMIT for one in running]
    drawn = sampler.sample(logits, sampling.temperature, torch.tensor(rows, device=logits.device), uniforms)
    for one, token, logprob in zip(running, *drawn, strict=True):
        one.ids.append(token)
        one.logprobs.append(logprob)
