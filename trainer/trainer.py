"""One rank of the trainer: the model, its adapter and its optimizer, and the steps that can be taken with them."""

import gc
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from policy.adapter import KEY_HALF, Adapter
from policy.adapter_files import read_adapter, write_adapter
from policy.base import Base
from policy.devices import model_device, precision_of
from policy.errors import CheckFailed, Collapsed
from policy.files import stream_tensors, tensor_file
from policy.matmul import checked_matmul, use_matmul
from policy.messages import AdapterVersion, Ids, Sample
from policy.names import target_of
from policy.prepare import prepare_base
from policy.seeds import derive_seed
from policy.settings import ModelSettings, Target
from policy.shards import as_shard, checksum_of
from trainer.gathering import gather_layers
from trainer.gpu_usage import GpuUsage, measure_gpu_usage
from trainer.layout import Divisible, Peers
from trainer.loading import fill_model
from trainer.losses import CROSS_ENTROPY, DapoObjective, Objective
from trainer.model import LanguageModel
from trainer.optimizer import STATE, Optimizer
from trainer.passes import Passes
from trainer.process_group import join, wait_until_all_have_loaded, waiting_for_storage
from trainer.replicas import mark_factors
from trainer.reports import DapoReport, StepReport
from trainer.settings import DapoUpdateSettings, StageSettings, TrainerSettings

_CHECK_TOKENS = 48


def _every_token(ids: Ids) -> Sample:
    return Sample(ids, tuple(range(1, len(ids))))


def _gap(logprobs: Tensor, samples: Sequence[Sample]) -> float:
    sampled = torch.tensor([logprob for sample in samples for logprob in sample.engine_logprobs])
    return float((logprobs - sampled).abs().mean())


class Trainer:
    """All ranks must make the same calls. They get the same results, but only rank 0 gets the adapter's weights."""

    def __init__(self, model: ModelSettings, settings: TrainerSettings, seed: int, peers: Peers | None = None) -> None:
        self._token_budget, self._seed, self._warm_start = settings.token_budget, seed, model.warm_start
        base, self._device = Base(prepare_base(model)), model_device()
        precision = precision_of(model.dtype, self._device.type)
        divisible = Divisible(base.config, base.shapes, base.source.scheme.four_bit_format or "none")
        divisible.check(settings.layout)
        join(settings.layout, peers, self._device)

        self.model = LanguageModel(divisible, settings, precision.activations)
        matmul = checked_matmul(model.matmul, base, precision.activations, self._device, self.model.share)
        # A bad warm start shows here, before the long load.
        self.adapter = Adapter.of(base, model, precision.adapter, self._device, self.model.share)
        mark_factors(self.adapter)
        fill_model(self.model, base, self.adapter, self._device)
        wait_until_all_have_loaded(self._device)
        use_matmul(self.model, matmul)
        self._passes = Passes(self.model, settings.layout, self._device)
        self._words = base.config.vocab_size
        self.start_stage(StageSettings())
        self.load_first_adapter()

    def start_stage(self, settings: StageSettings) -> None:
        """Keep the adapter, and nothing else of the stage before."""
        vars(self).pop("optimizer", None)  # Or two optimizers' states would be held at once.
        self.optimizer = Optimizer(self._passes.ddp, self.adapter, settings, self._device)

    def release_memory(self) -> None:
        """Hand torch's cached GPU blocks back to the driver, for an engine that shares the GPU."""
        gc.collect()  # A tensor that is caught in a reference cycle would keep its block.
        torch.cuda.empty_cache()

    def gpu_usage(self) -> GpuUsage | None:
        return measure_gpu_usage(self._device)

    def load_adapter(self, tensors: Mapping[str, Tensor], source: str) -> None:
        self.adapter.load(tensors, source)
        self.optimizer.resync_masters()

    def load_first_adapter(self) -> None:
        """The warm start, or else a new adapter."""
        if self._warm_start:
            self.load_adapter(read_adapter(Path(self._warm_start), mapped=True), f"adapter {self._warm_start}")
        else:
            self.load_adapter(self.adapter.random(self._seed), "the new adapter")

    def load_canary(self, targets: tuple[Target, ...], projection: str | None = None, size: float = 1.0) -> None:
        self.load_adapter(self.adapter.random(derive_seed("canary"), targets, projection, size), "the canary adapter")

    def projections(self) -> list[tuple[Target | None, str]]:
        """Each kind that has a LoRA, such as `("attention", "o_proj")`."""
        modules = (name.rsplit(".", 2)[0] for name in self.adapter.shapes)
        kinds = list(dict.fromkeys((target_of(module), module.rpartition(".")[2]) for module in modules))
        return kinds + [(target, KEY_HALF) for target, projection in kinds if projection == "kv_b_proj"]

    def check_gradients(self) -> None:
        """Show that every factor is wired to the loss. Call with a canary loaded: a zero B hides its A."""
        ids = tuple(derive_seed("probe", i) % self._words for i in range(_CHECK_TOKENS))
        self.accumulate_gradient([_every_token(ids)], token_budget=_CHECK_TOKENS)
        for name, square in self.optimizer.squared_norms("gradient").items():
            if not square:
                raise CheckFailed(f"{name} gets no gradient, so it would never learn: leave out its LoRA target")

    def gathered(self, kind: str) -> Iterator[dict[str, Tensor]]:
        """A layer at a time, the whole of `weight`, `gradient`, `master`, `exp_avg` or `exp_avg_sq`."""
        dtype = self.adapter.dtype if kind == "weight" else torch.float32
        return gather_layers(self.adapter, self.optimizer.pieces(kind), dtype, self._device)

    @waiting_for_storage()
    def save(self, folder: Path) -> dict[str, str]:
        """Rank 0 writes, and returns each file's SHA-256 by its path in `folder`."""
        shapes, steps = self.adapter.shapes, torch.tensor(float(self.optimizer.steps))
        weights = (item for layer in self.gathered("weight") for item in layer.items())
        state = (
            (f"{name}.{kind}", value)
            for kind in STATE
            for layer in self.gathered(kind)
            for name, value in layer.items()
        )
        if torch.distributed.get_rank() != 0:
            list(weights), list(state)  # They give nothing here, and send this rank's parts.
            return {}
        written = write_adapter(folder / "adapter", self.adapter.spec, shapes, self.adapter.dtype, weights)
        counts = {f"{name}.step": steps for name in shapes}
        state_shapes = {f"{name}.{kind}": shape for kind in STATE for name, shape in shapes.items()} | dict.fromkeys(
            counts, ()
        )
        checksums = {f"adapter/{name}": checksum for name, checksum in written.items()}
        checksums["optimizer.safetensors"] = stream_tensors(
            folder / "optimizer.safetensors", state_shapes, torch.float32, itertools.chain(state, counts.items())
        )
        return checksums

    def restore(self, folder: Path, settings: StageSettings) -> None:
        """Go on with the stage that was saved in `folder`, by any layout."""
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
        return self.adapter.shards() if is_whole else map(as_shard, self.gathered("weight"))

    def score(self, sequences: Sequence[Ids]) -> list[list[float]]:
        """The log-probability of every token after the first."""
        flat = self.logprobs([_every_token(ids) for ids in sequences if len(ids) > 1])
        return [part.tolist() for part in flat.split([len(ids) - 1 for ids in sequences])]

    def scaled_logprobs(self, samples: Sequence[Sample], scale: float) -> list[float]:
        """Of every target, with the adapter's effect multiplied by `scale`."""
        budget = max(self._token_budget, *(len(sample.ids) for sample in samples))
        with self.adapter.scaled(scale):
            return self.logprobs(samples, token_budget=budget).tolist()

    def gap_to_engine(self, samples: Sequence[Sample], temperature: float) -> float:
        """The mean absolute difference from the log-probabilities at which the targets were sampled."""
        return _gap(self.logprobs(samples, temperature), samples)

    def mean_loss(self, samples: Sequence[Sample]) -> float:
        """SFT's, with no update."""
        return -float(self.logprobs(samples).mean())

    def sft_step(self, samples: Sequence[Sample], lr: float) -> StepReport:
        loss, _ = self.accumulate_gradient(samples)
        return StepReport(lr, loss, self._update(loss, lr), *self.adapter_norms())

    def dapo_step(
        self, samples: Sequence[Sample], settings: DapoUpdateSettings, temperature: float, step: int
    ) -> DapoReport:
        """`settings.minibatches` updates. With no samples there is none, as momentum would still move the adapter."""
        lr = settings.lr_at(step)
        if not samples:
            return DapoReport(lr, 0.0, 0.0, *self.adapter_norms(), clip_fraction=0.0, logprob_gap=None)
        self.model.route_format.check(samples)  # Each minibatch may be right by itself, and unlike the others.
        samples = list(samples)
        random.Random(derive_seed(self._seed, "minibatches", step)).shuffle(samples)
        batches = [samples[i :: settings.minibatches] for i in range(min(settings.minibatches, len(samples)))]
        sizes = [sum(len(sample.targets) for sample in batch) for batch in batches]
        with torch.no_grad():  # The first update gives its own share of the old log-probabilities.
            later = self._passes.run(
                list(itertools.chain(*batches[1:])), CROSS_ENTROPY, temperature, self._token_budget
            )

        outcomes, norms = [], []
        for batch, old in zip(batches, [None, *later.logprobs.split(sizes[1:])], strict=True):
            outcome = self._passes.run(batch, DapoObjective(batch, old, settings), temperature, self._token_budget)
            norms.append(self._update(float(outcome.values[:, 0].mean()), lr))
            outcomes.append(outcome)
        loss, clip_fraction = torch.cat([outcome.values for outcome in outcomes]).mean(0).tolist()
        first = outcomes[0]
        gap = _gap(torch.cat([first.logprobs, later.logprobs]), list(itertools.chain(*batches)))
        compared = first.compared + later.compared
        disagreement = (first.disagreements + later.disagreements) / compared if compared else None
        return DapoReport(lr, loss, sum(norms) / len(norms), *self.adapter_norms(), clip_fraction, gap, disagreement)

    def accumulate_gradient(
        self,
        samples: Sequence[Sample],
        objective: Objective = CROSS_ENTROPY,
        temperature: float = 1.0,
        token_budget: int | None = None,
    ) -> list[float]:
        """Leave the gradient of the mean loss over all targets. Returns that mean, and the share that was clipped."""
        outcome = self._passes.run(samples, objective, temperature, token_budget or self._token_budget)
        return outcome.values.mean(0).tolist()

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperature: float = 1.0, token_budget: int | None = None) -> Tensor:
        """Of every target, in order."""
        return self._passes.run(samples, CROSS_ENTROPY, temperature, token_budget or self._token_budget).logprobs

    def _update(self, loss: float, lr: float) -> float:
        if not math.isfinite(loss):  # Its gradient can be finite even so.
            raise Collapsed(f"the loss is not finite ({loss}), and the update was not applied: lower the stage's lr")
        return self.optimizer.step(lr)

    def adapter_norms(self) -> tuple[float, float, dict[str, tuple[float, float]]]:
        """The Euclidean norms of all the As together, of all the Bs, and both for each kind of module."""
        squares = {n: s for n, s in self.optimizer.squared_norms("weight").items() if n not in self.adapter.twins}

        def norms(names: Collection[str]) -> tuple[float, float]:
            a, b = (sum(squares[name] for name in names if f".lora_{letter}." in name) ** 0.5 for letter in "AB")
            return a, b

        by_kind = defaultdict(list)
        for name in squares:
            by_kind[str(target_of(name.rsplit(".", 2)[0]))].append(name)
        a, b = norms(squares)
        if not math.isfinite(a + b):
            raise Collapsed(
                "an update overflowed the adapter, which was neither synced nor saved: lower the stage's lr"
            )
        return a, b, {kind: norms(names) for kind, names in by_kind.items()}
