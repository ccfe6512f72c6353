"""Which LoRA factors go with which parts of a base. It needs only names and shapes."""

from collections.abc import Iterable, Mapping

from nibble.policy.cuts import Cut
from nibble.policy.models.targets import EMBEDDING, HEAD, any_target_of, is_embedding
from nibble.policy.names import factor_name, layer_of
from nibble.policy.settings import AdapterSpec


def adaptable(share: Mapping[str, Cut]) -> dict[str, Cut]:
    """By module, the matrices that can take a LoRA, as `[out, in]` after any axis of experts."""
    found = {name.removesuffix(".weight"): cut for name, cut in share.items() if len(cut) > 1}
    if EMBEDDING in found and HEAD not in found and "model.norm.weight" in share:  # The head is tied to it.
        found[HEAD] = found[EMBEDDING]
        if not any(layer_of(name) == 0 for name in share):  # A last stage holds it only as the head.
            del found[EMBEDDING]
    return {
        module: cut[::-1] if is_embedding(module) else cut for module, cut in found.items() if any_target_of(module)
    }


def factor_cuts(spec: AdapterSpec, share: Mapping[str, Cut]) -> dict[str, Cut]:
    """A is cut as its matrix's columns are, and B as its rows."""
    cuts = {}
    for module, cut in adaptable(share).items():
        if not (module in spec.modules if spec.modules else any_target_of(module) in spec.settings.targets):
            continue
        *experts, rows, columns = cut
        a_experts = b_experts = experts
        if experts and spec.settings.experts == "shared_outer":
            a_experts, b_experts = (
                (experts, [slice(0, 1)]) if module.endswith("down_proj") else ([slice(0, 1)], experts)
            )
        rank = slice(0, spec.rank_and_alpha(module)[0])
        cuts[factor_name(module, "A")] = (*a_experts, rank, columns)
        cuts[factor_name(module, "B")] = (*b_experts, rows, rank)
    return cuts


def twin_factors(spec: AdapterSpec, names: Iterable[str]) -> dict[str, str]:
    """Each routed up's A that is no tensor of its own, and the gate's that it is."""
    ups = (name for name in names if spec.shares_gate_up_a and name.endswith(".experts.up_proj.lora_A.weight"))
    return {name: name.replace("up_proj", "gate_proj") for name in ups}
