"""What a model is made of, as plain data: all that it takes to divide it, plan for it and check a server against it."""

import contextlib
import functools
import hashlib
import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from nibble.core.files import cache_folder
from nibble.policy.cuts import Shape
from nibble.policy.models.family import Config
from nibble.policy.names import is_stack, layer_of


@dataclass(frozen=True)
class Mixer:
    """The part of a layer through which a token sees earlier ones."""

    kind: Literal["attention", "latent", "sparse_latent", "delta_net"]
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None


@dataclass(frozen=True)
class Anatomy:
    config: dict[str, Any]
    """With transformers' defaults."""
    shapes: dict[str, Shape]
    """Of the logical tensors. A routed projection is one `[experts, out, in]` stack, with gate and up apart."""
    in_fp32: frozenset[str]
    """The tensors that are not rounded to bf16, such as those that feed a top-k."""
    parameters: int
    mixers: tuple[Mixer, ...]
    top_k: int
    """The experts that a token goes to in a layer. 0 if the model has none."""
    stage_starts: tuple[int, ...]
    """The layers at which a pipeline stage may begin."""

    @property
    def routed(self) -> dict[int, Shape]:
        """For each layer that has routed experts, the shape of their gates: `[experts, width, hidden]`."""
        gates = (name for name in self.shapes if is_stack(name) and name.endswith("gate_proj.weight"))
        return {layer_of(name) or 0: self.shapes[name] for name in gates}


@functools.cache
def _source_digest() -> str:
    """Of the code that describes a model, with the families' records."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def remembered_anatomy(config: Config, name: str) -> Anatomy:
    """Describing a model takes torch and transformers, whose import the driver is otherwise spared."""
    key = json.dumps([_source_digest(), version("transformers"), config])
    path, as_json = (
        cache_folder() / f"anatomy-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json",
        TypeAdapter(Anatomy),
    )
    with contextlib.suppress(OSError, ValueError):
        return as_json.validate_json(path.read_bytes())
    from nibble.policy.models.skeleton import anatomy_of, empty_model, make_config

    anatomy = anatomy_of(empty_model(make_config(config, name)))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_json.dump_json(anatomy))  # One that is cut short is no JSON, and is written again.
    return anatomy
