"""The sizes that decide what a decoder layer allocates, read from the names and shapes of its tensors."""

from collections import defaultdict
from dataclasses import dataclass

from nibble.policy.cuts import Shape
from nibble.policy.models.anatomy import Anatomy, Mixer
from nibble.policy.names import is_routed, layer_of


@dataclass(frozen=True)
class LayerShape:
    mixer: Mixer
    norms: int
    """Over the hidden states. Most families have two, and Gemma has up to eight."""
    normed: int
    """How many of queries, keys and values, in that order, go through a norm."""
    has_output_gate: bool
    has_sinks: bool
    has_indexer: bool
    mlp_width: int
    """Of the dense MLP, or of the shared experts."""
    experts: int
    expert_width: int
    has_expert_biases: bool


def layer_shapes(anatomy: Anatomy) -> list[LayerShape]:
    layers: dict[int | None, dict[str, Shape]] = defaultdict(dict)
    for name, shape in anatomy.shapes.items():
        layers[layer_of(name)][name.split(".", 3)[-1]] = shape
    routed = anatomy.routed
    return [_shape_of(mixer, layers[i], routed.get(i, (0, 0))) for i, mixer in enumerate(anatomy.mixers)]


def _shape_of(mixer: Mixer, shapes: dict[str, Shape], gates: Shape) -> LayerShape:
    plain = {name: shape for name, shape in shapes.items() if not is_routed(f".{name}")}
    # Gemma 4's router and its values have norms with no weight.
    norms = sum(name.count(".") == 1 and ("norm" in name or name == "router.scale") for name in plain)
    return LayerShape(
        mixer,
        norms,
        normed=2 * ("self_attn.q_norm.weight" in plain) + ("layer_scalar" in plain),
        has_output_gate=plain.get("self_attn.q_proj.weight", (0,))[0] > mixer.heads * mixer.key_dim,
        has_sinks="self_attn.sinks" in plain,
        has_indexer=any(".indexer." in name for name in plain),
        mlp_width=sum(shape[0] for name, shape in plain.items() if name.endswith(".gate_proj.weight")),
        experts=gates[0],
        expert_width=gates[1],
        has_expert_biases=any(name.endswith(".bias") for name in shapes.keys() - plain.keys()),
    )
