"""Whether a run fits its machine, from the base's config.json alone."""

import bisect
import itertools
import logging
import math
from collections.abc import Iterator

from policy.errors import InputError
from rl.memory.colocation import Colocation, Phase
from rl.memory.engines import Engine
from rl.memory.machine import machine_for
from rl.memory.outline import Outline, outline_of
from rl.memory.ranks import RankMemory, Ranks
from rl.memory.report import Plan
from rl.schema import Recipe
from trainer.layout import Layout

_MOST_TOKENS = 2**31
_MOST_RANKS = 128
_NODE_GPUS = 8  # Tensor parallelism is not offered across nodes.
_SUGGESTIONS = 3
_FILLED = 0.95  # How full a colocated KV cache makes a GPU. The rest is for what the estimates miss.
_BEFORE_HOPPER = ("A100", "A100-40GB", "L40S")

log = logging.getLogger("nibble")


def check_fits(recipe: Recipe) -> None:
    """Only a named GPU can refuse a run, as the driver need not be on the machine that will do the work."""
    plan = make_plan(recipe)
    if plan.fits:
        log.info(f"plan: {plan.summary()}")
    elif plan.machine.is_named:
        raise InputError(f"the run does not fit plan.gpu:\n{plan.table()}")
    else:
        log.warning(f"plan: {plan.summary()}. `nibble plan` shows why, and plan.gpu names another machine's GPU")


def make_plan(recipe: Recipe) -> Plan:
    return _Planner(recipe).plan()


def plan_for_a_gpu(recipe: Recipe) -> RankMemory:
    """The fullest rank, whether or not this host has a GPU."""
    ranks, settings = _ranks_of(recipe, outline_of(recipe.model, on_gpu=True)), recipe.trainer
    layout, tokens = settings.layout, settings.token_budget
    stages = (ranks.memory(layout, stage, tokens, settings.recompute) for stage in range(layout.pp))
    return max(stages, key=lambda stage: stage.total_bytes)


def _ranks_of(recipe: Recipe, outline: Outline) -> Ranks:
    return Ranks(outline, with_entropy=bool(recipe.dapo and recipe.dapo.entropy))


class _Planner:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._machine = recipe, machine_for(recipe.plan.gpu, recipe.model.device)
        self._outline = outline_of(recipe.model, self._machine.on_gpu)
        self._outline.model.check(recipe.trainer.layout)
        self._ranks = _ranks_of(recipe, self._outline)
        episodes = max(recipe.eval.episodes, recipe.dapo.groups * recipe.dapo.group_size if recipe.dapo else 1)
        is_sglang = recipe.rollout.engine == "sglang"
        is_attached = is_sglang and not recipe.rollout.launches_servers  # They are on the user's own machines.
        self._replicas = recipe.rollout.replicas if recipe.plays and not is_attached else 0
        self._is_colocated = recipe.rollout.colocate and self._machine.on_gpu and self._replicas > 0
        has_experts = any(len(shape) == 3 for shape in self._outline.model.shapes.values())
        if is_sglang and self._replicas and has_experts and self._machine.name in _BEFORE_HOPPER:
            raise InputError(
                f"plan.gpu is {self._machine.name}, and SGLang runs experts with LoRA only on Hopper and Blackwell: "
                "use an H100, H200 or B200, or set rollout.engine=embedded"
            )
        self._engine = Engine(self._outline, recipe.rollout, math.ceil(episodes / recipe.rollout.replicas))

    def plan(self) -> Plan:
        settings, capacity = self._recipe.trainer, self._machine.capacity
        layout, tokens, recompute = settings.layout, settings.token_budget, settings.recompute

        def fullest(recompute: bool) -> RankMemory:
            return max(self._stages(layout, tokens, recompute), key=lambda stage: stage.total_bytes)

        needed = self._needed(layout, tokens, recompute)
        cache_tokens = self._cache_tokens(layout, tokens, recompute) if self._is_colocated else None
        lengths = range(1, _MOST_TOKENS)
        return Plan(
            self._machine,
            self._outline.parameters,
            settings,
            fullest(recompute),
            fullest(not recompute).total_bytes,
            self._engine.memory(tokens, cache_tokens) if self._replicas else None,
            needed,
            bisect.bisect_right(lengths, capacity, key=lambda length: self._needed(layout, length, recompute)),
            tuple(itertools.islice(self._layouts_that_fit(), _SUGGESTIONS)) if needed > capacity else (),
            cache_tokens,
            self._colocation(layout, tokens, recompute, cache_tokens) if self._engines_beside_a_rank(layout) else None,
        )

    def _engines_beside_a_rank(self, layout: Layout) -> int:
        """On its GPU. As in placement, embedded engines go there if there are too few GPUs."""
        if self._recipe.rollout.engine == "sglang" or not self._machine.on_gpu:
            return int(self._is_colocated)
        gpus = self._gpus(layout)
        return math.ceil(self._replicas / gpus) if layout.ranks <= gpus < layout.ranks + self._replicas else 0

    def _gpus(self, layout: Layout) -> int:
        """For the ranks and the embedded engines."""
        return layout.ranks if self._recipe.plan.shared else self._machine.gpus or layout.ranks + self._replicas

    def _colocation(self, layout: Layout, tokens: int, recompute: bool, cache_tokens: int | None = None) -> Colocation:
        """Beside the fullest rank. Without `cache_tokens`, SGLang has the least cache that will do."""
        stages, engines = self._stages(layout, tokens, recompute), self._engines_beside_a_rank(layout)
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

    def _stages(self, layout: Layout, tokens: int, recompute: bool) -> list[RankMemory]:
        return [self._ranks.memory(layout, stage, tokens, recompute) for stage in range(layout.pp)]

    def _needed(self, layout: Layout, tokens: int, recompute: bool) -> int:
        """On the fullest GPU, or in the RAM of the one host."""
        engine = self._engine.memory(tokens).total_bytes if self._replicas else 0
        if beside_a_rank := self._engines_beside_a_rank(layout):
            has_spare_gpus = not self._is_colocated and self._gpus(layout) > layout.ranks
            on_their_own = min(2 * beside_a_rank, self._replicas) * has_spare_gpus  # Ray packs fractions.
            return max(self._colocation(layout, tokens, recompute).peak_bytes, engine * on_their_own)
        totals = [stage.total_bytes for stage in self._stages(layout, tokens, recompute)]
        if not self._machine.on_gpu:
            in_object_store = self._ranks.synced_by_layer.total() * self._outline.factor_size * self._recipe.plays
            return sum(totals) * layout.ranks // layout.pp + engine * self._replicas + in_object_store
        return max(*totals, engine)

    def _layouts_that_fit(self) -> Iterator[Layout]:
        """On the fewest ranks that have any, from the recipe's up, and with the least exchange between ranks first."""
        settings, capacity = self._recipe.trainer, self._machine.capacity
        tokens = settings.token_budget
        if self._replicas and self._engine.memory(tokens).total_bytes > capacity:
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
                    and self._ranks.memory(layout, 0, tokens, settings.recompute).total_bytes <= capacity
                    and self._needed(layout, tokens, settings.recompute) <= capacity
                ):
                    is_found = True
                    yield layout
            if is_found:
                return

    def _candidates(self, ranks: int) -> Iterator[Layout]:
        """Those that spread the experts as widely as they can, since a second copy of them never saves memory."""
        sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
        experts = max((shape[0] for shape in self._outline.model.shapes.values() if len(shape) == 3), default=0)
        for pp, etp, tp in itertools.product(sizes, repeat=3):
            if max(tp, etp) <= _NODE_GPUS and ranks % (pp * tp) == ranks % (pp * etp) == 0:
                yield Layout(ranks, tp, pp, math.gcd(ranks // (pp * etp), experts or 1), etp)
