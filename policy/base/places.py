"""Where a checkpoint keeps a logical tensor. Routed experts are stored one by one, or fused in one of two ways."""

from dataclasses import dataclass, field

from torch import Tensor

from nibble.core.errors import InputError
from nibble.policy.base.source import Source
from nibble.policy.base.stored import Stored, StoredTensors
from nibble.policy.cuts import Shape
from nibble.policy.models.family import Family
from nibble.policy.names import fused_name, is_routed, is_stack
from nibble.policy.quant.encodings import PLAIN, Plain


@dataclass(frozen=True)
class Place:
    stored: tuple[Stored, ...]
    """One tensor, or one for each expert."""
    is_fused: bool = False
    """Whether the one tensor has a leading axis of experts."""
    rows: slice = field(default_factory=lambda: slice(None))
    """Of an expert in a fused tensor, those of this projection."""
    is_transposed: bool = False

    @property
    def encoding(self) -> Plain:
        return self.stored[0].encoding

    def of(self, expert: int | None) -> Stored:
        return self.stored[0 if self.is_fused else expert or 0]

    def own_part(self, matrix: Tensor) -> Tensor:
        """From what is stored for one expert, or from anything else that has an entry for each row of that."""
        return (matrix.T if self.is_transposed else matrix)[self.rows]


def find_place(source: Source, tensors: StoredTensors, name: str, shape: Shape) -> Place:
    """Where it is stored, or else where it should be."""

    def stored_as(own: str) -> str | None:
        """transformers reads the published names and its own."""
        return next(filter(tensors.has, (source.stored_name(own), source.prefix.stored(own), own)), None)

    if not is_routed(name):
        return Place((tensors.describe(stored_as(name) or source.stored_name(name), shape),))
    fused = stored_as(fused_tensor(name))
    if fused or not is_stack(name):
        return _fused_place(source, tensors, name, shape, fused or source.stored_name(fused_tensor(name)))
    names = (source.prefix.stored(source.family.expert_name(name, expert)) for expert in range(shape[0]))
    found = [tensors.describe(own, shape[1:]) for own in names]
    encoding = next((one.encoding for one in found if one.encoding is not PLAIN), PLAIN)  # One for the stack.
    return Place(tuple(Stored(one.name, one.shape, encoding) for one in found))


def fused_tensor(name: str) -> str:
    """transformers' parameter for a routed projection's weights or biases."""
    module, _, kind = name.rpartition(".")
    return fused_name(module) + "_bias" * (kind == "bias")


def fused_rows(family: Family, name: str, count: int) -> slice:
    """Where a projection's `count` rows lie among those of a fused expert."""
    if ".down_proj." in name:
        return slice(None)
    is_up = int(".up_proj." in name)
    return slice(is_up, None, 2) if family.interleaves_experts else slice(is_up * count, (is_up + 1) * count)


def _fused_place(source: Source, tensors: StoredTensors, name: str, shape: Shape, stored_name: str) -> Place:
    experts, n_out, *n_in = shape
    both = n_out * (1 + (".down_proj." not in name))
    stored = tensors.describe(stored_name, (experts, both, *n_in))
    if (form := stored.encoding.form) not in (None, "mxfp4"):
        raise InputError(
            f"{source.name} stores {stored_name} in {form} as one tensor, and nibble reads that format only an expert "
            "at a time: name the unquantized checkpoint"
        )
    if is_transposed := source.family.interleaves_experts and bool(n_in) and not form:
        stored = tensors.describe(stored_name, (experts, *n_in, both))
    return Place((stored,), True, fused_rows(source.family, name, n_out), is_transposed)
