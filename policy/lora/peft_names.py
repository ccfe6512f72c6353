"""What a tensor's name in PEFT's files says, whichever tool and whichever version of transformers wrote it."""

import re
from dataclasses import dataclass

from nibble.policy.base.prefixes import language_name
from nibble.policy.lora.peft_config import PeftConfig
from nibble.policy.models.family import Family
from nibble.policy.models.targets import EMBEDDING, HEAD, any_target_of, is_embedding
from nibble.policy.names import PROJECTIONS, factor_name

PREFIX = "base_model.model."

# Towers for images and sound, their projectors, and multi-token prediction.
_BESIDE_TEXT = r"(model\.)?(visual|(vision|audio)_\w+|embed_(vision|audio)|(multi_modal|mm)_projector|mtp)\."
_NUMBERED = dict(zip(("w1", "w3", "w2"), PROJECTIONS, strict=True))


@dataclass(frozen=True)
class Name:
    """Of one factor."""

    spelled: str
    """The module or the fused parameter, as the adapter's config would name it, but with no expert's number."""
    modules: tuple[str, ...]
    """The logical names. There are two for the fused gate and up."""
    letter: str
    is_fused: bool = False
    expert: int | None = None


def key_of(module: str, letter: str) -> str:
    return PREFIX + (f"{module}.lora_embedding_{letter}" if ".embed_tokens" in module else factor_name(module, letter))


def is_beside_text(key: str) -> bool:
    """Whether it adapts a part of the checkpoint that no text passes through."""
    return bool(re.match(_BESIDE_TEXT, key.removeprefix(PREFIX)))


def copy_of_base(key: str) -> str | None:
    """The base's weight that a tensor repeats. PEFT saves the embedding and the head beside a LoRA on either."""
    match = re.fullmatch(r"(.+?)(\.base_layer)?\.weight", key.removeprefix(PREFIX))
    return f"{module}.weight" if match and (module := _logical(match[1], None)) in (EMBEDDING, HEAD) else None


def parse(key: str, config: PeftConfig, family: Family | None) -> Name | None:
    """None if it is no factor that nibble can apply."""
    match = re.fullmatch(r"(.+)\.lora_(embedding_)?([AB])(?(2)|\.weight)", key.removeprefix(PREFIX))
    if not match:
        return None
    spelled, letter = match[1], match[3]
    # PEFT wraps the fused experts once for each parameter that it targets, and gate_up_proj's wrapper is the inner one.
    if fused := re.fullmatch(r"(.+\.experts)(\.base_layer)?", spelled):
        is_down = not fused[2] and config.targets_parameter(f"{fused[1]}.down_proj")
        parameter, halves = ("down_proj", PROJECTIONS[2:]) if is_down else ("gate_up_proj", PROJECTIONS[:2])
        modules = tuple(_logical(f"{fused[1]}.{half}", family) for half in halves)
        name = Name(f"{fused[1]}.{parameter}", modules, letter, is_fused=True)
    elif one := re.fullmatch(r"(.+\.experts)\.(\d+)(\.\w+)", spelled):
        name = Name(one[1] + one[3], (_logical(one[1] + one[3], family),), letter, expert=int(one[2]))
    else:
        name = Name(spelled, (_logical(spelled, family),), letter)
    return name if any_target_of(name.modules[0]) and is_embedding(name.modules[0]) == bool(match[2]) else None


def _logical(module: str, family: Family | None) -> str:
    if (module := language_name(module)) == "model.unembed_tokens":  # Tinker's name.
        return HEAD
    weight = re.sub(r"(?<=\.experts\.)w[123]$", lambda found: _NUMBERED[found[0]], module) + ".weight"
    for part, stored in family.stored_names.items() if family else ():
        weight = weight.replace(stored, part)
    return weight.removesuffix(".weight")
