"""The adapter versions on one server, and their files on its node.

SGLang answers 200 to names that it drops, and dies of a wrong shape at the next request, so both are checked here.
"""

import itertools
import re
import shutil
from collections.abc import Buffer, Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from policy.adapter import Adapter
from policy.adapter_export import as_factors, regularized, write_for_sglang, write_sglang_config
from policy.base import Base
from policy.cuts import Shape
from policy.errors import CheckFailed, InputError
from policy.files import open_tensors
from policy.shards import checksum_of, factors_of
from rollout.sglang.client import Client


@dataclass
class Version:
    folder: Path
    has_answered: bool = False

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
        write = self._write_regularized if self._outline.spec.modules else self._write_as_they_are
        try:
            version.folder.mkdir()
            checksum = write(version.folder, name, shards)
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
        return checksum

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

    def _write_as_they_are(self, folder: Path, name: str, shards: Iterable[Buffer]) -> str:
        """SGLang reads our shards as they are, so one layer at a time is in memory, and none is decoded."""
        shapes: dict[str, Shape] = {}
        numbers = itertools.count()

        def store(shard: Buffer) -> None:
            (path := folder / f"layer-{next(numbers):03d}.safetensors").write_bytes(shard)
            with open_tensors(path) as file:
                shapes.update({key: tuple(file.get_slice(key).get_shape()) for key in file.keys()})

        checksum = checksum_of(shards, store)
        self._check_shapes(name, shapes)
        write_sglang_config(folder, self._outline.spec, self._outline.loras, self._base.name)
        return checksum

    def _write_regularized(self, folder: Path, name: str, shards: Iterable[Buffer]) -> str:
        tensors: dict[str, Tensor] = {}
        checksum = checksum_of(shards, lambda shard: tensors.update(factors_of(shard)))
        self._check_shapes(name, {key: tuple(tensor.shape) for key, tensor in tensors.items()})
        write_for_sglang(folder, *regularized(self._base, self._outline.spec, as_factors(tensors)), self._base.name)
        return checksum

    def _check_shapes(self, name: str, shapes: dict[str, Shape]) -> None:
        for key in self._outline.shapes | shapes:
            if (found := shapes.get(key)) != (expected := self._outline.shapes.get(key)):
                raise CheckFailed(
                    f"in adapter {name}, {key} is {found or 'missing'}, and should be {expected or 'absent'}"
                )
