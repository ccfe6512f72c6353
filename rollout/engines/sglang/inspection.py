"""Comparing how a running server was started with what the run needs."""

from typing import Any

from nibble.core.errors import InputError
from nibble.policy.settings import LoraSettings
from nibble.rollout.engines.sglang.client import Client
from nibble.rollout.settings import RolloutSettings


def inspect_server(client: Client, lora: LoraSettings, settings: RolloutSettings) -> dict[str, Any]:
    """Returns the server's own description. The sync's proof would catch most of these too, but not name the mend."""
    info = client.call("/server_info")
    is_shared_outer = lora.experts == "shared_outer"
    needs = {
        "with --enable-lora": info.get("enable_lora"),
        f"with --max-lora-rank {lora.rank} or more": (info.get("max_lora_rank") or lora.rank) >= lora.rank,
        "with --max-host-loras 2 or more": (info.get("max_host_loras") or 2) >= 2,
        f"{'with' if is_shared_outer else 'without'} --experts-shared-outer-loras": (
            "experts" not in lora.targets or bool(info.get("experts_shared_outer_loras")) == is_shared_outer
        ),
        "with --enable-return-routed-experts": not settings.routing_replay or info.get("enable_return_routed_experts"),
        "with --dp-size 1": (info.get("dp_size") or 1) == 1,
        "with --pp-size 1": (info.get("pp_size") or 1) == 1,
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise InputError(f"the server cannot serve this recipe: start it {', and '.join(unmet)}")
    return info
