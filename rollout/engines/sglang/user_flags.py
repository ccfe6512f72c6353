"""Reading `rollout.sglang.flags` as SGLang's parser will, and refusing those that would spoil a run."""

from collections.abc import Iterator, Sequence

from nibble.core.errors import InputError

_REASONS = {
    "SGLang loads adapters only without data parallelism. Raise rollout.replicas instead": (
        *("--dp-size", "--data-parallel-size", "--attn-dp-size", "--attention-data-parallel-size"),
        "--enable-dp-attention",
    ),
    "a server has the GPUs that are reserved for it, all on one node. Set rollout.gpus instead": (
        *("--tp-size", "--tensor-parallel-size", "--pp-size", "--pipeline-parallel-size"),
        *("--nnodes", "--base-gpu-id", "--gpu-id-step"),
    ),
    "with speculative decoding, SGLang ignores the seed of each sample": ("--speculative-algorithm",),
    "it changes how tokens are drawn, in a way that the trainer's ratio does not account for": (
        "--preferred-sampling-params",
        "--enable-watermark",
    ),
    "SGLang would cut prompts without an error, and the trainer would see other tokens": ("--allow-auto-truncate",),
    "SGLang would serve another model than the trainer's. Set the recipe's model section instead": (
        *("--model-path", "--json-model-override-args", "--training-free-loop"),
        *("--dtype", "--device", "--quantization"),
    ),
    "nibble loads each adapter, and sizes the server for it. Set model.lora or model.warm_start instead": (
        *("--lora-paths", "--max-lora-rank", "--lora-target-modules", "--no-lora-strict-loading"),
        *("--experts-shared-outer-loras", "--no-experts-shared-outer-loras"),
    ),
    "nibble chooses the address and makes the keys. To choose your own, run the server and set rollout.sglang.urls": (
        *("--host", "--port"),
        *("--api-key", "--admin-api-key"),
    ),
    "nibble cannot check the flags in a file. List them in the recipe instead": ("--config",),
}
REFUSED = {flag: reason for reason, flags in _REASONS.items() for flag in flags}


def check_user_flags(flags: Sequence[str]) -> None:
    if flags and not flags[0].startswith("--"):
        raise InputError("rollout.sglang.flags starts with a value: start with a flag, as in [--page-size, '64']")
    for given, _ in _options(flags):  # No value is quoted, as it may be a key.
        if meant := [flag for flag in REFUSED if flag.startswith(given)]:
            spelled = given if given in meant else f"{given} (short for {meant[0]})"
            reason = REFUSED[given if given in meant else meant[0]]
            raise InputError(f"remove {spelled} from rollout.sglang.flags: {reason}")


def value_of(flags: Sequence[str], flag: str) -> str | None:
    """The last one counts."""
    values = [value for given, value in _options(flags) if flag.startswith(given)]
    return values[-1] if values else None


def _options(flags: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each name, which argparse lets be any beginning of a flag, with what follows it."""
    for index, word in enumerate(flags):
        name, equals, value = word.partition("=")
        if name.startswith("--") and name != "--":
            yield name, value if equals else next(iter(flags[index + 1 :]), None)
