"""What can go wrong between nibble and a real SGLang server, for a `Proxy` to do."""

import json
import random
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.support.builders import edit_json


def rewrite(folder, change):
    for path in Path(folder).glob("*.safetensors"):
        save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def load_not_done(path, body, forward, past):
    return (200, {"success": True}) if path == "/load_lora_adapter" else forward(body)


def load_not_done_but_listed(path, body, forward, past):
    if path == "/v1/models":
        return 200, {"data": [{"id": one["lora_name"], "root": one["lora_path"]} for one in past]}
    return load_not_done(path, body, forward, past)


def _dropped(part, path, body, forward):
    if path == "/load_lora_adapter":
        rewrite(body["lora_path"], lambda tensors: {n: t for n, t in tensors.items() if part not in n})
    return forward(body)


def experts_dropped(path, body, forward, past):
    return _dropped(".experts.", path, body, forward)


def one_layer_dropped(path, body, forward, past):
    return _dropped("layers.1.", path, body, forward)


def half_scale(path, body, forward, past):
    if path == "/load_lora_adapter":
        config = Path(body["lora_path"], "adapter_config.json")
        edit_json(config, lora_alpha=json.loads(config.read_text())["lora_alpha"] / 2)
    return forward(body)


def no_fault(path, body, forward, past):
    return forward(body)


def zeros_loaded(path, body, forward, past):
    if path == "/load_lora_adapter":
        rewrite(
            body["lora_path"],
            lambda tensors: {name: tensor.new_zeros(tensor.shape) for name, tensor in tensors.items()},
        )
    return forward(body)


def old_folder_loaded(path, body, forward, past):
    return forward(body | {"lora_path": past[-2]["lora_path"]} if path == "/load_lora_adapter" else body)


def old_files_loaded(path, body, forward, past):
    if path == "/load_lora_adapter":
        for file in Path(past[-2]["lora_path"]).glob("*.safetensors"):
            shutil.copy(file, body["lora_path"])
    return forward(body)


def old_version_served(path, body, forward, past):
    return forward(body | {"lora_path": past[-2]["lora_name"]} if path == "/generate" and body["lora_path"] else body)


def inject(proxy, fault, at="", has_plugin=True):
    """From the load of the adapter named `at` on. Scores jitter all along, as they do on a GPU."""
    noise = random.Random(0)

    def maybe(path, body, forward):
        past = [body for path, body in proxy.seen if path == "/load_lora_adapter"]
        status, answer = (fault if past and past[-1]["lora_name"].endswith(at) else no_fault)(path, body, forward, past)
        if path == "/generate" and status == 200:
            meta = answer["meta_info"]
            for entry in meta.get("input_token_logprobs", []) + meta.get("output_token_logprobs", []):
                entry[0] = entry[0] and entry[0] + noise.uniform(-1e-6, 1e-6)
            for receipt in Path(past[-1]["lora_path"]).glob("receipts/*") if past and not has_plugin else ():
                receipt.unlink(missing_ok=True)
        return status, answer

    proxy.fault = maybe


def episodes_played_with(proxy, name):
    sampled = [body for path, body in proxy.seen if path == "/generate" and "sampling_seed" in body["sampling_params"]]
    return [body for body in sampled if body["lora_path"].endswith(name)]


WRONG_TENSORS = {
    old_version_served: "rank 0 did not report computing with it",
    old_files_loaded: "has other values",
    half_scale: "its scale is 1, and should be 2",
    experts_dropped: r"experts\.gate_proj\.lora_A\.weight is all zeros",
    one_layer_dropped: r"The first, model\.layers\.1\..* is all zeros",
    zeros_loaded: r"The first, model\.layers\.0\..* is all zeros",
}
"""Faults that the server acknowledges, and what the error must say."""
