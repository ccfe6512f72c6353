"""The trainer: the model, its adapter and its optimizer, and the steps that can be taken with them."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from policy.adapter import Adapter
from policy.adapter_files import read_adapter, write_adapter
from policy.base import Base
from policy.devices import precision_of
from policy.errors import CheckFailed
from policy.files import TensorFile, write_tensors
from policy.messages import AdapterVersion, Ids, Probe, Sample
from policy.prepare import prepare_base
from policy.seeds import derive_seed
from policy.settings import ModelSettings, Target
from trainer.batching import Pack, pack_samples
from trainer.losses import DapoObjective, Objective, cross_entropy, target_logprobs
from trainer.model import build_model
from trainer.optimizer import Optimizer
from trainer.process_group import join_single_rank
from trainer.reports import DapoReport, StepReport
from trainer.settings import DapoUpdateSettings, StageSettings, TrainerSettings

_PROBE_TOKENS = 48


def _whole(ids: Ids) -> Sample:
    return Sample(ids, tuple(range(1, len(ids))))


class Trainer:
    def __init__(self, model: ModelSettings, settings: TrainerSettings, seed: int) -> None:
        join_single_rank()
        self._token_budget, self._seed, self._warm_start = settings.token_budget, seed, model.warm_start
        base, precision = Base(prepare_base(model)), precision_of(model.dtype, "cpu")
        self.adapter = Adapter.of(base, model, precision.adapter)  # A bad warm start shows before the long load.
        self.model = build_model(base, precision, self.adapter)
        self.model.config.finalize_model_grads_func = finalize_model_grads
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        self._ddp = DistributedDataParallel(self.model.config, ddp, self.model)
        self._probe_ids = tuple(derive_seed("probe", i) % base.config.vocab_size for i in range(_PROBE_TOKENS))
        self.start_stage(StageSettings())
        self.load_first_adapter()

    def start_stage(self, settings: StageSettings) -> None:
        """Keep the adapter, and nothing else of the stage before."""
        self.optimizer = Optimizer(self._ddp, self.adapter.parameters(), settings)

    def load_adapter(self, tensors: Mapping[str, Tensor], source: str) -> None:
        self.adapter.load(tensors, source)
        self.optimizer.resync_masters()

    def load_first_adapter(self) -> None:
        """The warm start, or else a new adapter."""
        if self._warm_start:
            self.load_adapter(read_adapter(Path(self._warm_start)), f"adapter {self._warm_start}")
        else:
            self.load_adapter(self.adapter.random(self._seed), "the new adapter")

    def load_canary(self, targets: tuple[Target, ...]) -> None:
        self.load_adapter(self.adapter.random(derive_seed("canary"), canary=targets), "the canary adapter")

    def check_gradients(self) -> None:
        """Show that every factor is wired to the loss. Call with a canary loaded: a zero B hides its A."""
        self.accumulate_gradient([_whole(self._probe_ids)], token_budget=_PROBE_TOKENS)
        for name, factor in self.adapter.parameters().items():
            if not factor.main_grad.any():  # type: ignore[attr-defined]
                raise CheckFailed(f"{name} gets no gradient, so it would never learn: leave out its LoRA target")

    def save(self, folder: Path) -> None:
        write_adapter(folder / "adapter", self.adapter.spec, self.adapter.parameters())
        write_tensors(folder / "optimizer.safetensors", self.optimizer.state())

    def restore(self, folder: Path, settings: StageSettings) -> None:
        """Go on with the stage that was saved in `folder`."""
        self.start_stage(settings)
        self.load_adapter(read_adapter(folder / "adapter"), f"checkpoint {folder}")
        self.optimizer.load_state(TensorFile(folder / "optimizer.safetensors"), f"checkpoint {folder}")

    def describe_adapter(self, name: str) -> AdapterVersion:
        def probe() -> tuple[float, ...]:
            return tuple(self.logprobs([_whole(self._probe_ids)], token_budget=_PROBE_TOKENS).tolist())

        with self.adapter.disabled():
            base = probe()
        return AdapterVersion(name, self.adapter.checksum(), Probe(self._probe_ids, base, probe()))

    def adapter_shards(self) -> Iterator[bytes]:
        return self.adapter.shards()

    def score(self, sequences: Sequence[Ids]) -> list[list[float]]:
        """The log-probability of every token after the first."""
        flat = self.logprobs([_whole(ids) for ids in sequences if len(ids) > 1])
        return [part.tolist() for part in flat.split([len(ids) - 1 for ids in sequences])]

    def sft_step(self, samples: Sequence[Sample], lr: float) -> StepReport:
        loss = self.accumulate_gradient(samples)
        return StepReport(lr, loss, self.optimizer.step(lr), *self.adapter.norms())

    def dapo_step(
        self, samples: Sequence[Sample], settings: DapoUpdateSettings, temperature: float, step: int
    ) -> DapoReport:
        """`settings.minibatches` updates. With no samples there is none, as momentum would still move the adapter."""
        lr = settings.lr_at(step)
        if not samples:
            return DapoReport(lr, 0.0, 0.0, *self.adapter.norms(), clip_fraction=0.0, logprob_gap=None)
        samples = list(samples)
        random.Random(derive_seed(self._seed, "minibatches", step)).shuffle(samples)
        batches = [samples[i :: settings.minibatches] for i in range(min(settings.minibatches, len(samples)))]
        sizes = [sum(len(sample.targets) for sample in batch) for batch in batches]
        old = self.logprobs([sample for batch in batches for sample in batch], temperature)

        outcomes, norms = [], []
        for batch, batch_old in zip(batches, old.split(sizes), strict=True):
            objective = DapoObjective(batch, batch_old, settings)
            loss = self.accumulate_gradient(batch, objective, temperature)
            norms.append(self.optimizer.step(lr))
            outcomes.append((loss * len(batch_old), objective.clipped_tokens, objective.total_gap))
        loss, clip_fraction, gap = (sum(column) / len(old) for column in zip(*outcomes, strict=True))
        return DapoReport(lr, loss, sum(norms) / len(norms), *self.adapter.norms(), clip_fraction, gap)

    def accumulate_gradient(
        self,
        samples: Sequence[Sample],
        objective: Objective = cross_entropy,
        temperature: float = 1.0,
        token_budget: int | None = None,
    ) -> float:
        """Leave in `main_grad` the gradient of the objective's mean over all targets, and return that mean."""
        self._ddp.zero_grad_buffer()
        return float(self._run(samples, objective, temperature, token_budget).mean())

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperature: float = 1.0, token_budget: int | None = None) -> Tensor:
        """Of every target, in order."""
        return self._run(samples, target_logprobs, temperature, token_budget) if samples else torch.empty(0)

    def _run(
        self, samples: Sequence[Sample], objective: Objective, temperature: float, token_budget: int | None
    ) -> Tensor:
        """The objective at every target, through Megatron's schedule, with a backward pass unless grad is off."""
        packs = pack_samples(samples, token_budget or self._token_budget)
        values = torch.empty(sum(len(pack.target_ids) for pack in packs))

        def forward_step(remaining: Iterator[Pack], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            pack = next(remaining)

            def loss_sum(logits: Tensor) -> tuple[Tensor, Tensor, None]:
                per_target = objective(pack, (logits / temperature).log_softmax(-1))
                values[pack.target_order] = per_target.detach()
                # Megatron divides the gradient by the count summed over all micro-batches and ranks.
                return per_target.sum(), torch.tensor(len(per_target), dtype=torch.int), None

            return model(pack.ids, pack.lengths, pack.rows), loss_sum

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(packs),
            model=[self._ddp],
            num_microbatches=len(packs),
            seq_length=self._token_budget,
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
        return values
