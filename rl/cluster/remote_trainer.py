"""The driver's handle on the trainer's ranks."""

import inspect
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Concatenate

import ray

from nibble.core.messages import AdapterVersion
from nibble.policy.settings import ModelSpec
from nibble.rl.cluster.host import DEATHS, PLACE_SECONDS, host_in, last_line, wait_for
from nibble.rl.cluster.placement import Slot
from nibble.trainer.interface import TrainerApi, TrainerDown
from nibble.trainer.parallel.layout import Peers
from nibble.trainer.settings import TrainerSettings

_PING_SECONDS, _NODE_SECONDS = 5.0, 90.0


def _on_every_rank[**Arguments, Result](
    method: Callable[Concatenate[TrainerApi, Arguments], Result],
) -> Callable[Concatenate["RemoteTrainer", Arguments], Result]:
    def call(trainer: "RemoteTrainer", /, *args: Arguments.args, **keys: Arguments.kwargs) -> Result:
        (bound := inspect.signature(method).bind(trainer, *args, **keys)).apply_defaults()
        stored = ray.put(bound.args[1:])  # Once, and not once a rank.
        return trainer.results([actor.call.remote(method.__name__, stored) for actor in trainer.actors])[0]

    return call


class RemoteTrainer:
    """A `TrainerApi` whose calls go to every rank, and give rank 0's result."""

    rank_class = "nibble.trainer.trainer.Trainer"

    forward = _on_every_rank(TrainerApi.forward)
    forward_backward = _on_every_rank(TrainerApi.forward_backward)
    optim_step = _on_every_rank(TrainerApi.optim_step)
    adapter_norms = _on_every_rank(TrainerApi.adapter_norms)
    start_stage = _on_every_rank(TrainerApi.start_stage)
    save = _on_every_rank(TrainerApi.save)
    restore = _on_every_rank(TrainerApi.restore)
    load_first_adapter = _on_every_rank(TrainerApi.load_first_adapter)
    hold_reference = _on_every_rank(TrainerApi.hold_reference)
    hold_teacher = _on_every_rank(TrainerApi.hold_teacher)
    teacher_forward = _on_every_rank(TrainerApi.teacher_forward)
    load_canary = _on_every_rank(TrainerApi.load_canary)
    check_packing = _on_every_rank(TrainerApi.check_packing)
    check_gradients = _on_every_rank(TrainerApi.check_gradients)
    projections = _on_every_rank(TrainerApi.projections)
    score = _on_every_rank(TrainerApi.score)
    scaled_logprobs = _on_every_rank(TrainerApi.scaled_logprobs)
    computes_in_bf16 = _on_every_rank(TrainerApi.computes_in_bf16)
    release_memory = _on_every_rank(TrainerApi.release_memory)
    gpu_usage = _on_every_rank(TrainerApi.gpu_usage)
    capacity = _on_every_rank(TrainerApi.capacity)
    recompute_above = _on_every_rank(TrainerApi.recompute_above)

    def __init__(
        self,
        stack: ExitStack,
        slots: list[Slot],
        shared: Path,
        model: ModelSpec,
        settings: TrainerSettings,
        seed: int,
    ) -> None:
        """The ranks meet in the folder `shared`."""
        self._slots, self._shared, self._arguments = slots, shared, (settings, seed)
        self._life = stack.enter_context(ExitStack())
        self._start(model)

    def _start(self, model: ModelSpec) -> None:
        meeting = Path(self._life.enter_context(tempfile.TemporaryDirectory(prefix=".ranks-", dir=self._shared)))
        on_one_node = len({slot.node for slot in self._slots}) == 1
        self.actors = list(map(host_in, self._slots))
        self._placed, self.starting = [actor.gpus.remote() for actor in self.actors], []
        for rank, (actor, slot) in enumerate(zip(self.actors, self._slots, strict=True)):
            self._life.callback(ray.kill, actor)
            arguments = model, *self._arguments, Peers(rank, meeting / "file", on_one_node)
            self.starting.append(actor.build.remote(meeting, (), slot.threads, self.rank_class, *arguments))

    def restart(self, model: ModelSpec) -> None:
        """All ranks, since those that live are waiting for the dead one."""
        self._life.close()
        self._start(model)
        if ray.wait(self._placed, num_returns=len(self._placed), timeout=PLACE_SECONDS)[1]:
            raise TrainerDown(f"the cluster had no room for the trainer's ranks in {PLACE_SECONDS:g} s")
        self.results(self.starting)

    def put_adapter(self, name: str) -> tuple[AdapterVersion, list[Any]]:
        return self.results([actor.put_adapter.remote(name) for actor in self.actors])[0]

    def gpus(self) -> list[list[str]]:
        """Each rank's, as its node numbers them."""
        return self.results(self._placed)

    def results(self, references: list[Any]) -> list[Any]:
        try:
            return wait_for(references)
        except ray.exceptions.RayError as error:
            # A rank that has lost its peer raises a RuntimeError, long before Ray gives up on a silent node.
            self._check_alive(_NODE_SECONDS if isinstance(error, RuntimeError) else _PING_SECONDS)
            raise

    def _check_alive(self, seconds: float) -> None:
        pings = [actor.gpus.remote() for actor in self.actors]
        silent = pings
        while silent and (answered := ray.wait(silent, timeout=seconds))[0]:
            (ping,), silent = answered
            try:
                ray.get(ping)
            except DEATHS as error:
                raise TrainerDown(f"trainer rank {pings.index(ping)} died: {last_line(error)}") from None
