"""How far an engine's log-probabilities may be from the trainer's, on tokens that the model sampled."""

from nibble.rollout.settings import RolloutSettings

BF16_GAP, FP32_GAP = 0.3, 0.02


def gap_limit(settings: RolloutSettings, is_bf16: bool) -> float:
    """Of the mean absolute difference, at temperature 1. `is_bf16` is whether either side computes in it."""
    return settings.max_gap or (BF16_GAP if is_bf16 else FP32_GAP)


def likely_causes(settings: RolloutSettings, is_long: bool = False) -> str:
    """Of a gap over the limit, the likeliest first. `is_long` is for one that only a long prompt shows."""
    causes = {
        "your server has another base, precision or adapter: compare its flags with docs/scaling.md": (
            settings.attaches_servers
        ),
        'sparse attention chooses other keys: see that config.json has "indexer_rope_interleave": true': is_long,
        "rollout.sglang.flags changes the arithmetic, as an FP8 cache or another MoE runner does: remove them": (
            settings.kind.has_server and bool(settings.sglang.flags)
        ),
        "rounding sends tokens to other experts, if the model has any: set rollout.routing_replay=true": (
            not settings.routing_replay
        ),
        "model.base is not the same on every node: compare the copies": True,
        "the trainer rounds activations to 4 bits, or its kernel is wrong here: try model.matmul=portable": True,
        "this model is that sensitive to rounding: raise rollout.max_gap": True,
    }
    likely = [cause for cause, applies in causes.items() if applies]
    return "The likely causes, in order:" + "".join(f"\n    {n}. {cause}" for n, cause in enumerate(likely, 1))
