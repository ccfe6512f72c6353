"""Reading and forcing the choices of stock transformers' routers, without any of nibble's code."""

import contextlib

import torch

from nibble.core.messages import Sample

EXPERTS = 6  # In every stock model that does not group them.


def as_bytes(routes):
    return routes.numpy().astype("uint16").tobytes()


def as_routes(data, like):
    return torch.frombuffer(bytearray(data), dtype=torch.uint16).long().view(-1, *like.shape[1:])


def forward_with(model, ids, forced=None):
    """The log-probabilities of `ids[1:]`, and the routers' own choices, `[tokens - 1, layers, top_k]` and sorted."""
    own = []

    def choose(router, inputs, output):
        logits, _, chosen = output
        own.append(chosen.sort().values)
        if forced is not None:
            chosen = forced[:, len(own) - 1]
            return logits, _weights(router, logits, chosen), chosen

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                hooks.enter_context(module.register_forward_hook(choose))
        tokens = torch.tensor(ids)
        logprobs = model(tokens[None, :-1], use_cache=False).logits[0].log_softmax(-1)
    return logprobs.gather(1, tokens[1:, None])[:, 0], torch.stack(own, dim=1)


def _weights(router, logits, chosen):
    """As each kind of router goes on after its top-k."""
    kind = type(router).__name__
    if kind.startswith("Gemma"):  # It gives probabilities, not logits.
        return logits.gather(1, chosen) / logits.gather(1, chosen).sum(-1, True) * router.per_expert_scale[chosen]
    scores = logits.sigmoid() if kind.startswith(("Glm", "Deepseek", "MiniMax")) else logits.softmax(-1)
    scores = scores.gather(1, chosen)
    if getattr(router, "norm_topk_prob", True):
        scores = scores / scores.sum(-1, keepdim=True)
    return scores * getattr(router, "routed_scaling_factor", 1.0)


def random_routes(tokens, layers, top_k, seed, experts=EXPERTS):
    order = torch.rand(tokens, layers, experts, generator=torch.Generator().manual_seed(seed)).argsort()
    return order[..., :top_k]


def played(ids, routes, logprobs=None, advantage=1.0):
    """A sample whose every token but the first is a target."""
    logprobs = (-4.0,) * (len(ids) - 1) if logprobs is None else tuple(logprobs.tolist())
    return Sample(ids, tuple(range(1, len(ids))), logprobs, advantage, as_bytes(routes))
