"""One rank of the trainer: the model, its adapter and its optimizer, and the steps that can be taken with them."""

import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nibble.core.errors import CheckFailed, Collapsed, InputError
from nibble.core.host_memory import host_ram
from nibble.core.messages import AdapterVersion, Ids, Sample
from nibble.core.seeds import derive_seed
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base
from nibble.policy.devices import model_device, precision_of
from nibble.policy.lora.adapter import KEY_HALF, Adapter
from nibble.policy.lora.files import read_adapter, write_adapter
from nibble.policy.lora.shards import as_shard, checksum_of
from nibble.policy.matmul import checked_matmul, use_matmul
from nibble.policy.model import attach_adapter, load_model, swapped
from nibble.policy.models.targets import any_target_of
from nibble.policy.settings import ModelSpec, Target
from nibble.policy.tensor_files import stream_tensors, tensor_file
from nibble.trainer.gpu_usage import GpuUsage
from nibble.trainer.interface import REFERENCE, PassResult, TrainerApi
from nibble.trainer.model.delta_nets import check_delta_rule
from nibble.trainer.model.language_model import LanguageModel
from nibble.trainer.objectives import Loss, cross_entropy
from nibble.trainer.optimizer import STATE, Optimizer
from nibble.trainer.packing_check import check_packing
from nibble.trainer.parallel.layout import ModelGeometry, Peers
from nibble.trainer.parallel.process_group import join, wait_until_all_have_loaded, waiting_for_storage
from nibble.trainer.parallel.replicas import mark_factors
from nibble.trainer.passes import Passes
from nibble.trainer.settings import StageSettings, TrainerSettings

_CHECK_TOKENS = 48


def _every_token(ids: Ids) -> Sample:
    return Sample(ids, tuple(range(1, len(ids))))


class Trainer(TrainerApi):
    """All ranks must make the same calls. They get the same results, but only rank 0 gets the adapter's weights."""

    def __init__(self, model: ModelSpec, settings: TrainerSettings, seed: int, peers: Peers | None = None) -> None:
        self._token_budget, self._seed, self._first = settings.token_budget, seed, model.adapter
        base, self._device = Base(prepare_base(model)), model_device()
        precision = precision_of(model.dtype, self._device.type)
        geometry = ModelGeometry(base.anatomy, base.formats)
        geometry.check(settings.layout)
        join(settings.layout, peers, self._device)

        share, self._replicas = geometry.share(settings.layout, torch.distributed.get_rank()), settings.layout.dp
        matmul = checked_matmul(model.matmul, base, precision.activations, self._device, share)
        for mixer in set(base.anatomy.mixers):
            if mixer.kind == "delta_net" and self._device.type == "cuda":
                check_delta_rule(mixer, precision.activations, self._device)
        # A bad warm start shows here, before the long load.
        self.adapter = Adapter.of(base, model, precision.adapter, self._device, share)
        mark_factors(self.adapter)
        stock = load_model(base, precision.activations, lambda name: self._device, share)
        attach_adapter(stock, self.adapter)
        self._spec, self._share, self._modules = model, share, dict(stock.named_modules())
        self.model = LanguageModel(stock, geometry, settings)
        wait_until_all_have_loaded(self._device)
        use_matmul(self.model, matmul)
        self._passes = Passes(self.model, settings.layout, self._device)
        self._passes.tokens_without_recompute = 0 if settings.recompute else math.inf
        self._words = base.config.vocab_size
        self._reference: dict[Tensor, Tensor] = {}
        """For each factor, its value in the reference."""
        self._teacher: Adapter | None = None
        self.start_stage(StageSettings())
        self.load_first_adapter()

    def start_stage(self, settings: StageSettings) -> None:
        vars(self).pop("optimizer", None)  # Or two optimizers' states would be held at once.
        self.optimizer = Optimizer(self._passes.ddp, self.adapter, settings, self._device)

    def release_memory(self) -> None:
        gc.collect()  # A tensor that is caught in a reference cycle would keep its block.
        torch.cuda.empty_cache()

    def gpu_usage(self) -> GpuUsage | None:
        device = self._device
        if device.type != "cuda":
            return None
        free, total = torch.cuda.mem_get_info(device)
        peaks = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        sizes = torch.tensor([*peaks, total - free - torch.cuda.memory_reserved(device)], device=device)
        torch.distributed.all_reduce(sizes, torch.distributed.ReduceOp.MAX)
        return GpuUsage(*sizes.tolist())

    def capacity(self) -> tuple[bool, int]:
        device, room = self._device, host_ram()
        if on_gpu := device.type == "cuda":
            room = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        torch.distributed.all_reduce(least := torch.tensor(room, device=device), torch.distributed.ReduceOp.MIN)
        return on_gpu, int(least)

    def recompute_above(self, tokens: int) -> None:
        self._passes.tokens_without_recompute = tokens

    def load_adapter(self, tensors: Mapping[str, Tensor], source: str) -> None:
        self.adapter.load(tensors, source)
        self.optimizer.resync_masters()

    def load_first_adapter(self) -> None:
        if self._first:
            self.load_adapter(self.adapter.read(self._first, mapped=True), f"adapter {self._first}")
        else:
            self.load_adapter(self.adapter.random(self._seed), "the new adapter")

    def hold_reference(self, folder: Path | None) -> None:
        self._reference = {}
        if folder:
            self._reference = {factor: torch.empty_like(factor) for factor in self.adapter.parameters().values()}
            with self._as_reference():
                self.adapter.load(self.adapter.read(folder, mapped=True), f"the reference {folder}")

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        assert self._reference
        trained = {factor: factor.data for factor in self._reference}
        try:
            for factor, values in self._reference.items():
                factor.data = values
            yield
        finally:
            for factor, values in trained.items():
                factor.data = values

    def hold_teacher(self, folder: Path) -> None:
        base, model = Base(prepare_base(self._spec)), self._spec.changed(adapter=folder)
        self._teacher = teacher = Adapter.of(base, model, self.adapter.dtype, self._device, self._share)
        teacher.load(teacher.read(folder, mapped=True), f"the teacher {folder}")

    def teacher_forward(self, samples: Sequence[Sample], temperature: float) -> PassResult:
        assert self._teacher
        with swapped(self._modules, self.adapter, self._teacher):
            return self.forward(samples, temperature)

    def load_canary(self, targets: tuple[Target, ...], projection: str | None = None, size: float = 1.0) -> None:
        self.load_adapter(self.adapter.random(derive_seed("canary"), targets, projection, size), "the canary adapter")

    def projections(self) -> list[tuple[Target | None, str]]:
        modules = (name.rsplit(".", 2)[0] for name in self.adapter.shapes if name not in self.adapter.frozen)
        kinds = list(dict.fromkeys((any_target_of(module), module.rpartition(".")[2]) for module in modules))
        return kinds + [(target, KEY_HALF) for target, projection in kinds if projection == "kv_b_proj"]

    def check_gradients(self) -> None:
        if self.adapter.frozen == self.adapter.shapes.keys():
            raise InputError("the warm start adapts only the indexer, which gets no gradient: use another adapter")
        ids = tuple(derive_seed("probe", i) % self._words for i in range(_CHECK_TOKENS))
        self._passes.run([_every_token(ids)], cross_entropy, 1.0, _CHECK_TOKENS)
        for name, square in self.optimizer.squared_norms("gradient").items():
            if not square and name not in self.adapter.frozen:
                raise CheckFailed(f"{name} gets no gradient, so it would never learn: leave out its LoRA target")

    def check_packing(self) -> None:
        check_packing(self.model, self._passes, self._words, self._replicas)

    @waiting_for_storage()
    def save(self, folder: Path) -> dict[str, str]:
        """Rank 0 writes."""
        shapes, steps = self.adapter.shapes, torch.tensor(float(self.optimizer.steps))
        checksums = self._save_adapter(folder, "adapter")
        if self._reference:
            with self._as_reference():
                checksums |= self._save_adapter(folder, REFERENCE)
        state = (
            (f"{name}.{kind}", value)
            for kind in STATE
            for layer in self.optimizer.gathered(kind)
            for name, value in layer.items()
        )
        if torch.distributed.get_rank() != 0:
            list(state)  # It gives nothing here, and sends this rank's parts.
            return {}
        counts = {f"{name}.step": steps for name in shapes}
        state_shapes = {f"{name}.{kind}": shape for kind in STATE for name, shape in shapes.items()}
        state_shapes |= dict.fromkeys(counts, ())
        checksums["optimizer.safetensors"] = stream_tensors(
            folder / "optimizer.safetensors", state_shapes, torch.float32, itertools.chain(state, counts.items())
        )
        return checksums

    def _save_adapter(self, folder: Path, name: str) -> dict[str, str]:
        adapter, weights = self.adapter, (item for layer in self.optimizer.gathered("weight") for item in layer.items())
        if torch.distributed.get_rank() != 0:
            list(weights)
            return {}
        written = write_adapter(folder / name, adapter.spec, adapter.shapes, adapter.dtype, weights)
        return {f"{name}/{file}": checksum for file, checksum in written.items()}

    def restore(self, folder: Path, settings: StageSettings) -> None:
        self.start_stage(settings)
        self.load_adapter(read_adapter(folder / "adapter", mapped=True), f"checkpoint {folder}")
        self.optimizer.load_state(tensor_file(folder / "optimizer.safetensors", mapped=True), f"checkpoint {folder}")

    def describe_adapter(self, name: str, send: Callable[[bytes], object] = len) -> AdapterVersion:
        """Each shard goes to `send` on its way into the checksum."""
        return AdapterVersion(name, checksum_of(self.adapter_shards(), send))

    def computes_in_bf16(self) -> bool:
        return self.model.config.params_dtype == torch.bfloat16

    def adapter_shards(self) -> Iterator[bytes]:
        is_whole = torch.distributed.get_world_size() == 1
        return self.adapter.shards() if is_whole else map(as_shard, self.optimizer.gathered("weight"))

    def score(self, sequences: Sequence[Ids]) -> list[list[float]]:
        flat = self.logprobs([_every_token(ids) for ids in sequences if len(ids) > 1])
        return [part.tolist() for part in flat.split([len(ids) - 1 for ids in sequences])]

    def scaled_logprobs(self, samples: Sequence[Sample], scale: float) -> list[float]:
        budget = max(self._token_budget, *(len(sample.ids) for sample in samples))
        with self.adapter.scaled(scale):
            return self.logprobs(samples, token_budget=budget).tolist()

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperature: float = 1.0, token_budget: int | None = None) -> Tensor:
        """Of every target, in order."""
        result = self._passes.run(samples, cross_entropy, temperature, token_budget or self._token_budget)
        return torch.from_numpy(result.logprobs)

    @torch.no_grad()
    def forward(self, samples: Sequence[Sample], temperature: float = 1.0, as_reference: bool = False) -> PassResult:
        with self._as_reference() if as_reference else nullcontext():
            return self._passes.run(samples, cross_entropy, temperature, self._token_budget)

    def forward_backward(
        self,
        samples: Sequence[Sample],
        loss: Loss,
        temperature: float = 1.0,
        old_logprobs: np.ndarray | None = None,
        with_entropy: bool = False,
        reference_logprobs: np.ndarray | None = None,
    ) -> PassResult:
        return self._passes.run(
            samples, loss, temperature, self._token_budget, old_logprobs, with_entropy, reference_logprobs
        )

    def optim_step(self, lr: float) -> float:
        return self.optimizer.step(lr)

    def adapter_norms(self) -> dict[str, float]:
        squares = {n: s for n, s in self.optimizer.squared_norms("weight").items() if n not in self.adapter.twins}
        sums: dict[str, float] = defaultdict(float)
        for name, square in squares.items():
            module, factor, _ = name.rsplit(".", 2)
            for kind in ("", f"{any_target_of(module)}/"):
                sums[f"adapter/{kind}{factor[-1].lower()}_norm"] += square
        if not math.isfinite(sum(sums.values())):
            raise Collapsed(
                "an update overflowed the adapter, which was neither synced nor saved: lower the stage's lr"
            )
        return {name: total**0.5 for name, total in sums.items()}
