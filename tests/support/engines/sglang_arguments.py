"""Runs in SGLang's environment: puts command lines through its parsing, resolution and checks, as if on a GPU.

Reads `{label: [capability, flags]}` from stdin, and writes what became of each to the file that it is given.
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from sglang.kernels.jit.utils.compile import cache
from sglang.srt.arg_groups import memory_hook
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.environ import envs, third_party_cache_defaults
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, Mxfp4Config
from sglang.srt.managers.utils import get_request_length_limits
from sglang.srt.plugins import GENERAL_PLUGINS_GROUP, load_plugins, load_plugins_by_group
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.srt.utils.weight_page_cache_prefetch import _SHARED_FILESYSTEMS

_MEBIBYTES = {9: 143_771, 10: 183_359}  # An H200 and a B200.


@contextlib.contextmanager
def gpu(major):
    facts = dict(is_cuda=True, has_flashinfer=True, has_amx=False, device_sm=10 * major, device_capability=(major, 0))
    facts |= dict.fromkeys(("is_sm90", "is_hopper_with_cuda_12_3"), major == 9)
    facts |= dict.fromkeys(("is_sm100", "is_sm100_or_sm110", "is_blackwell"), major == 10)
    with (
        override_platform(**facts),
        mock.patch("sglang.srt.utils.is_cuda", return_value=True),  # It decides on CUDA graphs for prefills.
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(major, 0)),
        mock.patch.object(memory_hook, "get_device_memory_capacity", return_value=_MEBIBYTES[major]),
        mock.patch.dict(QUANTIZATION_METHODS, mxfp4=Mxfp4Config),  # Listed on import, if there is a GPU.
        mock.patch.dict("os.environ"),  # Resolution sets variables.
    ):
        yield


def resolved(flags):
    try:
        arguments = prepare_server_args(flags)
        arguments.resolve_once()
        arguments.check_server_args()
    except (Exception, SystemExit) as error:
        return {"error": repr(error)}
    view, model = resolving_view(arguments), model_config_of(arguments)
    return {key: getattr(view, key) for key in arguments.resolved_dict() if hasattr(view, key)} | {
        "graphs": [view.cuda_graph_config.prefill.backend, view.cuda_graph_config.decode.backend],
        "longest_prompt": get_request_length_limits(
            model.context_len, view.max_total_tokens or sys.maxsize, dllm_block_size=0, num_reserved_tokens=0
        )[1],
        "is_multimodal": bool(model.is_multimodal),
        "model_quantization": model.quantization,
        "indexer_rope_interleave": getattr(model.hf_config, "indexer_rope_interleave", None),
        "dense_shortcut_up_to": envs.SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD.get(),
    }


def main():
    load_plugins()
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    found = {
        "options": list(parser._option_string_actions),
        "variables": [name for name in dir(envs) if name.startswith("SGLANG_")],
        "plugins": list(load_plugins_by_group(GENERAL_PLUGINS_GROUP)),
        "warmup_timeout": envs.SGLANG_WARMUP_TIMEOUT.get(),
        "caches": [cache.cache_root(), envs.SGLANG_DG_CACHE_DIR.get(), *third_party_cache_defaults().values()],
        "not_prefetched": sorted(_SHARED_FILESYSTEMS),
    }
    for label, (major, flags) in json.load(sys.stdin).items():
        with gpu(major):
            found[label] = resolved(flags)
    Path(sys.argv[1]).write_text(
        json.dumps(found, default=lambda one: sorted(one) if isinstance(one, set) else str(one))
    )


if __name__ == "__main__":
    main()
