"""An SGLang plugin for the one timer that has neither a flag nor a variable."""


def install() -> None:
    """SGLang gives up when its ranks finish loading 480 s apart. rollout.sglang.start_timeout decides instead."""
    from sglang.srt.model_executor.model_runner_components import load_model_utils

    load_model_utils.UNBALANCED_MODEL_LOADING_TIMEOUT_S = 7 * 24 * 3600
