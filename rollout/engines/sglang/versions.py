"""The adapter versions on one server, and their files on its node.

SGLang answers 200 to names that it drops, and dies of a wrong shape at the next request, so both are checked here.
"""

import itertools
import re
import shutil
from collections.abc import Buffer, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from nibble.core.errors import CheckFailed, InputError
from nibble.policy.base.checkpoint import Base
from nibble.policy.cuts import Shape
from nibble.policy.lora.adapter import Adapter
from nibble.policy.lora.export import as_factors, regularized, write_for_sglang, write_sglang_config
from nibble.policy.lora.shards import checksum_of, factors_of
from nibble.policy.names import factor_name
from nibble.rollout.engines.sglang.client import Client
from nibble.rollout.engines.sglang.receipts import as_held, check_receipts


@dataclass
class Version:
    folder: Path
    has_answered: bool = False
    unchecked: tuple[dict[str, Tensor], float] | None = field(default=None, compare=False)
    """The factors that the server was given, and their scale, until they are compared with what it holds."""

    @property
    def served_name(self) -> str:
        """Never used twice, even by another run on the same server."""
        return f"{self.folder.parent.name}.{self.folder.name}"


class Versions:
    def __init__(self, client: Client, folder: Path, base: Base, outline: Adapter) -> None:
        """`outline` has the factors' names and shapes, and need not have their values."""
        self._client, self._folder, self._base, self._outline = client, folder, base, outline
        self._held: dict[str, Version] = {}
        self._written: list[Version] = []
        self._numbers = itertools.count(1)

    def __getitem__(self, name: str) -> Version:
        """Asked for one that it has unloaded, the server would load it again from its old path."""
        if name not in self._held:
            raise CheckFailed(f"the engine was asked for adapter {name}, but holds {', '.join(self._held) or None}")
        return self._held[name]

    def load(self, name: str, shards: Iterable[Buffer]) -> str:
        """Returns the checksum of what the server was given."""
        readable = re.sub(r"[^\w-]", "-", Path(name).name, flags=re.ASCII)
        version = Version(self._folder / f"{next(self._numbers)}-{readable}")
        self._written.append(version)
        shards = list(shards)  # They stay in the object store, and the factors are views of them.
        factors = {key: factor for shard in shards for key, factor in factors_of(shard).items()}
        self._check_shapes(name, {key: tuple(factor.shape) for key, factor in factors.items()})
        try:
            version.folder.mkdir()
            (version.folder / "receipts").mkdir()
            version.unchecked = self._write(version.folder, shards, factors)
        except (OSError, InputError, SafetensorError) as error:
            self._on_server()  # A server that has died takes the folder with it, and this says so.
            raise InputError(
                f"cannot write adapter {name} to {self._folder} ({error}): "
                "free space there, or set rollout.sglang.adapter_dir"
            ) from None
        self._client.call("/load_lora_adapter", {"lora_name": version.served_name, "lora_path": str(version.folder)})
        if (source := self._on_server().get(version.served_name)) != str(version.folder):
            found = f"loaded it from {source}, not {version.folder}" if source else "does not hold it"
            raise CheckFailed(f"the server acknowledged adapter {name}, but {found}")
        self._held[name] = version
        return checksum_of(shards)

    def check_held(self, name: str, is_required: bool) -> bool:
        """After a pass with this version. Returns whether the plugin reported on it."""
        version = self[name]
        given, version.unchecked, receipts = version.unchecked, None, version.folder / "receipts"
        assert given
        try:
            if is_reported := is_required or any(receipts.iterdir()):
                check_receipts(receipts, name, as_held(given[0], self._base.anatomy), given[1])
        except (OSError, InputError):
            self._on_server()  # As above.
            raise
        return is_reported

    def keep_only(self, name: str | None) -> None:
        self._held = {name: self[name]} if name else {}
        on_server = self._on_server()
        for version in [version for version in self._written if version not in self._held.values()]:
            if version.served_name in on_server:
                self._client.call("/unload_lora_adapter", {"lora_name": version.served_name})
            shutil.rmtree(version.folder, ignore_errors=True)
            self._written.remove(version)

    def sweep(self, prefix: str) -> None:
        """Unload and delete what an actor that was killed left on the user's server, in folders named `prefix*`."""
        for name in self._on_server():
            if name.startswith(prefix):
                self._client.call("/unload_lora_adapter", {"lora_name": name})
        for folder in set(self._folder.parent.glob(f"{prefix}*")) - {self._folder}:
            shutil.rmtree(folder, ignore_errors=True)

    def _on_server(self) -> dict[str, str]:
        return {card["id"]: card["root"] for card in self._client.call("/v1/models")["data"]}

    def _write(self, folder: Path, shards: list[Buffer], factors: dict[str, Tensor]) -> tuple[dict[str, Tensor], float]:
        """Returns the factors as they were written, and their scale."""
        spec = self._outline.spec
        if spec.modules:
            spec, pairs = regularized(self._base, spec, as_factors(factors))
            write_for_sglang(folder, spec, pairs, self._base.name)
            factors = {
                factor_name(module, x): one for module in pairs for x, one in zip("AB", pairs[module], strict=True)
            }
        else:  # SGLang reads our shards as they are.
            for number, shard in enumerate(shards):
                (folder / f"layer-{number:03d}.safetensors").write_bytes(shard)
            write_sglang_config(folder, spec, self._outline.loras, self._base.name)
        return factors, spec.settings.alpha / spec.settings.rank

    def _check_shapes(self, name: str, shapes: dict[str, Shape]) -> None:
        for key in self._outline.shapes | shapes:
            if (found := shapes.get(key)) != (expected := self._outline.shapes.get(key)):
                raise CheckFailed(
                    f"in adapter {name}, {key} is {found or 'missing'}, and should be {expected or 'absent'}"
                )
