"""Whether a run fits its machine, from the base's config.json alone."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from nibble.core.errors import InputError
from nibble.core.progress import log
from nibble.rl.plan.engines import EngineModel, engine_model
from nibble.rl.plan.machine import Machine, machine_for
from nibble.rl.plan.outline import Outline, outline_of
from nibble.rl.plan.ranks import RankMemory, Ranks
from nibble.rl.plan.report import Colocation, Phase, Plan
from nibble.rl.recipe.job import Job
from nibble.rl.recipe.teacher import about_the_teacher
from nibble.trainer.parallel.layout import Layout

_MOST_TOKENS = 2**31
_MOST_RANKS = 128
_NODE_GPUS = 8  # Tensor and context parallelism are not offered across nodes.
_SUGGESTIONS = 3
_FILLED = 0.95  # How full a colocated KV cache makes a GPU. The rest is for what the estimates miss.
_WITH_ACTIVATIONS = {True: 0.75, False: 0.5}  # How full a GPU or a host may get, to save recomputing.
_BEFORE_HOPPER = ("A100", "A100-40GB", "L40S")


def check_fits(job: Job) -> None:
    """Only a named GPU can refuse a run, as the driver need not be on the machine that will do the work."""
    plan = make_plan(job)
    if plan.fits:
        log.info(f"plan: {plan.summary()}")
    elif plan.machine.is_named:
        raise InputError(f"the run does not fit plan.gpu:\n{plan.table()}")
    else:
        log.warning(f"plan: {plan.summary()}. `nibble plan` shows why, and plan.gpu names another machine's GPU")


def make_plan(job: Job) -> Plan:
    return _Planner(job).plan()


def tokens_without_recompute(job: Job, on_gpu: bool, capacity: int) -> int:
    """For the machine that the trainer reports, which may not be the driver's. An embedded engine may be there too."""
    recipe = job.recipe.changed(plan=job.recipe.plan.changed(shared=not job.recipe.rollout.kind.has_server))
    return _Planner(replace(job, recipe=recipe), Machine("the trainer's", capacity, on_gpu)).without_recompute()


def plan_for_a_gpu(job: Job, kept_tokens: int) -> RankMemory:
    """The fullest rank, whether or not this host has a GPU. Passes of up to `kept_tokens` keep their activations."""
    ranks, settings = _ranks_of(job, outline_of(job.model, on_gpu=True)), job.recipe.trainer
    passes = [(settings.token_budget, bool(settings.recompute)), *([(kept_tokens, False)] if kept_tokens else [])]
    return max((ranks.fullest(settings.layout, *one) for one in passes), key=lambda memory: memory.total_bytes)


def _ranks_of(job: Job, outline: Outline) -> Ranks:
    dapo, is_held = job.recipe.dapo, not job.recipe.teacher_engines
    teacher = outline_of(job.teacher, outline.on_gpu) if job.teacher and is_held else None
    return Ranks(outline, bool(dapo and dapo.entropy), bool(dapo and dapo.kl), teacher)


class _Planner:
    def __init__(self, job: Job, machine: Machine | None = None) -> None:
        recipe = job.recipe
        self._recipe, self._machine = recipe, machine or machine_for(recipe.plan.gpu, recipe.model.device)
        self._outline = outline_of(job.model, self._machine.on_gpu)
        self._outline.model.check(recipe.trainer.layout)
        self._ranks = _ranks_of(job, self._outline)
        evaluated = recipe.eval.episodes * recipe.eval.samples
        episodes = max(evaluated, recipe.dapo.groups * recipe.dapo.group_size if recipe.dapo else 1)
        # The user's servers are on the user's own machines.
        self._replicas = recipe.rollout.replicas if recipe.plays and not recipe.rollout.attaches_servers else 0
        self._is_colocated = recipe.rollout.colocate and self._machine.on_gpu and self._replicas > 0
        has_experts = bool(self._outline.model.anatomy.top_k)
        kind = recipe.rollout.kind
        if kind.experts_need_hopper and self._replicas and has_experts and self._machine.name in _BEFORE_HOPPER:
            raise InputError(
                f"plan.gpu is {self._machine.name}, and {kind.title} runs experts with LoRA only on Hopper and "
                "Blackwell: use an H100, H200 or B200, or set rollout.engine=embedded"
            )
        self._engine = engine_model(self._outline, recipe.rollout, math.ceil(episodes / recipe.rollout.replicas))
        self._teacher: EngineModel | None = None
        self._teachers, self._sharing_teachers, self._teacher_gpus = 0, 0, 0
        if job.teacher and (engines := recipe.teacher_engines):
            with about_the_teacher():
                # SGLang is sent all samples at once, and the embedded engine scores one at a time.
                at_once = episodes if engines.kind.batches_continuously else 1
                self._teacher = engine_model(outline_of(job.teacher, self._machine.on_gpu), engines, at_once, False)
            self._teachers = engines.replicas
            if kind.has_server or engines.kind.has_server:
                self._teacher_gpus = engines.replicas * engines.gpus
            else:
                self._sharing_teachers = engines.replicas

    def plan(self) -> Plan:
        settings, capacity = self._recipe.trainer, self._machine.capacity
        layout, tokens, recompute = settings.layout, settings.token_budget, bool(settings.recompute)
        needed = self._needed(layout, tokens, recompute)
        cache_tokens = self._cache_tokens(layout, tokens, recompute) if self._is_colocated else None
        lengths = range(1, _MOST_TOKENS)
        return Plan(
            self._machine,
            self._outline.model.anatomy.parameters,
            settings,
            self._ranks.fullest(layout, tokens, recompute),
            self._ranks.fullest(layout, tokens, not recompute).total_bytes,
            self._engine.memory(tokens, cache_tokens) if self._replicas else None,
            needed,
            bisect.bisect_right(lengths, capacity, key=lambda length: self._needed(layout, length, recompute)),
            tuple(itertools.islice(self._layouts_that_fit(), _SUGGESTIONS)) if needed > capacity else (),
            cache_tokens,
            self._colocation(layout, tokens, recompute, cache_tokens) if self._engines_beside_a_rank(layout) else None,
            self._teacher.memory(tokens) if self._teacher else None,
            self.without_recompute() if settings.recompute == "auto" else None,
        )

    def without_recompute(self) -> int:
        """The longest pass that can keep its activations: with room to spare, or in what a recomputed one may take."""
        layout, budget = self._recipe.trainer.layout, self._recipe.trainer.token_budget
        recomputed = self._ranks.fullest(layout, budget, True).total_bytes
        room = int(_WITH_ACTIVATIONS[self._machine.on_gpu] * self._machine.capacity)
        if not self._machine.on_gpu:
            room = recomputed + (room - self._needed(layout, budget, True)) // layout.ranks
        elif self._engines_beside_a_rank(layout):
            cache_tokens = self._cache_tokens(layout, budget, True) if self._is_colocated else None
            room -= self._colocation(layout, budget, True, cache_tokens).stepping.engine_bytes
            room -= self._teacher.memory(budget).total_bytes * self._sharing_teachers if self._teacher else 0
        return bisect.bisect_right(
            range(1, budget + 1),
            max(room, recomputed),
            key=lambda tokens: self._ranks.fullest(layout, tokens, False).total_bytes,
        )

    def _engines_beside_a_rank(self, layout: Layout) -> int:
        """On its GPU. As in placement, embedded engines go there if there are too few GPUs."""
        if self._recipe.rollout.kind.has_server or not self._machine.on_gpu:
            return int(self._is_colocated)
        gpus = self._gpus(layout)
        is_shared = layout.ranks <= gpus < layout.ranks + self._replicas + self._sharing_teachers
        return math.ceil(self._replicas / gpus) if is_shared else 0

    def _gpus(self, layout: Layout) -> int:
        """For the ranks and the embedded engines."""
        if self._recipe.plan.shared:
            return layout.ranks
        present = self._machine.gpus
        return present - self._teacher_gpus if present else layout.ranks + self._replicas + self._sharing_teachers

    def _colocation(self, layout: Layout, tokens: int, recompute: bool, cache_tokens: int | None = None) -> Colocation:
        """Beside the fullest rank. Without `cache_tokens`, SGLang has the least cache that will do."""
        stages, engines = self._ranks.stages(layout, tokens, recompute), self._engines_beside_a_rank(layout)
        stepping = max(stage.total_bytes for stage in stages)
        playing = engines * self._engine.memory(tokens, cache_tokens).total_bytes
        if self._recipe.rollout.overlap:  # They work at once, so each keeps its peak.
            return Colocation(Phase(stepping, playing), Phase(stepping, playing))
        return Colocation(
            stepping=Phase(stepping, engines * self._engine.resting_bytes(tokens)),
            playing=Phase(max(stage.resting_bytes for stage in stages), playing),
        )

    def _cache_tokens(self, layout: Layout, tokens: int, recompute: bool) -> int:
        others = self._colocation(layout, tokens, recompute, cache_tokens=0).playing.total_bytes
        return self._engine.cache_tokens_in(int(_FILLED * self._machine.capacity) - others, tokens)

    def _needed(self, layout: Layout, tokens: int, recompute: bool) -> int:
        """On the fullest GPU, or in the RAM of the one host."""
        others = self._needed_by_the_policy(layout, tokens, recompute)
        teacher = self._teacher.memory(tokens).total_bytes if self._teacher else 0
        if not self._machine.on_gpu:
            return others + teacher * self._teachers
        if self._sharing_teachers and self._engines_beside_a_rank(layout):
            return others + teacher * math.ceil(self._teachers / self._gpus(layout))
        return max(others, teacher)

    def _needed_by_the_policy(self, layout: Layout, tokens: int, recompute: bool) -> int:
        engine = self._engine.memory(tokens).total_bytes if self._replicas else 0
        if beside_a_rank := self._engines_beside_a_rank(layout):
            has_spare_gpus = not self._is_colocated and self._gpus(layout) > layout.ranks
            on_their_own = min(2 * beside_a_rank, self._replicas) * has_spare_gpus  # Ray packs fractions.
            return max(self._colocation(layout, tokens, recompute).peak_bytes, engine * on_their_own)
        totals = [stage.total_bytes for stage in self._ranks.stages(layout, tokens, recompute)]
        if not self._machine.on_gpu:
            in_object_store = self._ranks.synced_by_layer.total() * self._outline.factor_size * self._recipe.plays
            return sum(totals) * layout.ranks // layout.pp + engine * self._replicas + in_object_store
        return max(*totals, engine)

    def _layouts_that_fit(self) -> Iterator[Layout]:
        """On the fewest ranks that have any, from the recipe's up, and with the least exchange between ranks first."""
        settings, capacity = self._recipe.trainer, self._machine.capacity
        tokens, recompute = settings.token_budget, bool(settings.recompute)
        engines = self._engine if self._replicas else None, self._teacher
        if any(engine and engine.memory(tokens).total_bytes > capacity for engine in engines):
            return
        more = [2**power for power in range(_MOST_RANKS.bit_length()) if 2**power > settings.ranks]
        for ranks in [settings.ranks, *(more if self._machine.on_gpu else [1])]:
            if self._ranks.whole_base_bytes > ranks * capacity:
                continue
            is_found = False
            for layout in self._candidates(ranks):
                if (
                    self._ranks.least_bytes(layout, tokens) <= capacity
                    and self._outline.model.obstacle(layout) is None
                    and self._ranks.memory(layout, 0, tokens, recompute).total_bytes <= capacity
                    and self._needed(layout, tokens, recompute) <= capacity
                ):
                    is_found = True
                    yield layout
            if is_found:
                return

    def _candidates(self, ranks: int) -> Iterator[Layout]:
        """Those that spread the experts as widely as they can, since a second copy of them never saves memory."""
        sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
        experts = max((shape[0] for shape in self._outline.model.anatomy.routed.values()), default=0)
        for cp, pp, etp, tp in itertools.product(sizes, repeat=4):
            if max(tp * cp, etp) <= _NODE_GPUS and ranks % (pp * cp * tp) == ranks % (pp * etp) == 0:
                yield Layout(ranks, tp, pp, math.gcd(ranks // (pp * etp), experts or 1), etp, cp)
