"""A layer's routed experts: frozen gated MLPs with optional LoRA."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.kernels.plain import integers_on
from nibble.policy.layers.lora import Lora
from nibble.policy.names import PROJECTIONS
from nibble.policy.quant.stacks import FUSED_MAX_ROWS, Stack

# A CPU runs its experts in slices, with about this much input each. glibc maps larger temporaries afresh every time,
# and faulting their pages in adds an eighth to the layer's time.
SLICE_BYTES = 8 << 20


def sum_by_token(rows: Tensor, tokens: Tensor, count: int) -> Tensor:
    """`[count, hidden]`, from experts' outputs and the token of each. Every token has equally many.

    On a GPU, `index_add_` would add them in the order in which its threads arrive, and round after each.
    """
    by_token = rows.index_select(0, tokens.argsort(stable=True))
    return by_token.unflatten(0, (count, len(rows) // max(count, 1))).sum(1)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class RoutedExperts(nn.Module):
    """Stands in for transformers' experts module. The trainer, whose tokens come sorted, calls `run_sorted`.

    Its children go by number. Under their usual names, a PEFT target such as `gate_proj` would match them.
    """

    def __init__(
        self,
        stacks: dict[str, Stack],
        biases: dict[str, Tensor] | None = None,
        gate: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        """A bias is `[experts, out]`. `gate` joins the outputs of gate and up, and is SwiGLU if left out."""
        super().__init__()
        self.gate, self._is_plain = gate or _swiglu, not (gate or biases)
        for index, projection in enumerate(PROJECTIONS):
            self.register_buffer(f"bias_{index}", (biases or {}).get(projection))
        self.stacks = nn.ModuleList(stacks[projection] for projection in PROJECTIONS)
        self.loras = nn.ModuleDict()
        self.num_experts = stacks["gate_proj"].shape[0]

    def attach(self, projection: str, lora: Lora | None) -> None:
        if lora:
            self.loras[str(PROJECTIONS.index(projection))] = lora
        else:
            del self.loras[str(PROJECTIONS.index(projection))]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if projections := self._fusable(hidden_states, top_k_index, top_k_weights):
            rows = hidden_states.new_empty(*top_k_index.shape, hidden_states.shape[1], dtype=torch.float32)
            inputs = hidden_states.float().contiguous(), top_k_index, top_k_weights.float().contiguous()
            cpu.run_experts(projections, *inputs, rows)
            return rows.sum(1).to(hidden_states.dtype)
        choices = top_k_index.flatten()  # [tokens * top_k]
        order = choices.argsort(stable=True)
        tokens = order // top_k_index.shape[1]
        # The layer's one sync with the host. bincount would add two more, to check its input.
        counts = choices.new_zeros(self.num_experts).scatter_add_(0, choices, torch.ones_like(choices)).tolist()
        rows = self.run_sorted(hidden_states.index_select(0, tokens), counts, top_k_weights.flatten()[order])
        return sum_by_token(rows, tokens, len(hidden_states)).to(hidden_states.dtype)

    def run_sorted(self, rows: Tensor, counts: list[int], weights: Tensor) -> Tensor:
        """`rows` is `[sum(counts), hidden]`, sorted by expert; `weights` has the router's weight for each."""
        # In bf16, a shared factor's gradient would be rounded again with each slice.
        is_sliced = rows.is_cpu and rows.dtype == torch.float32 and rows.nbytes > SLICE_BYTES
        step = max(1, SLICE_BYTES * len(counts) // rows.nbytes) if is_sliced else len(counts)
        slices = [counts[first : first + step] for first in range(0, len(counts), step)]
        loras: Any = self.loras
        terms = {int(index): lora.in_slices(rows.dtype, list(map(len, slices))) for index, lora in loras.items()}

        def project(index: int, number: int, x: Tensor, routing: Tensor | None = None) -> Tensor:
            """`routing` is what `x` has been multiplied by."""
            own = slices[number]
            among_all = ([0] * (number * step) + own + [0] * len(counts))[: len(counts)]
            result = self.stacks[index](x, among_all)
            if (bias := getattr(self, f"bias_{index}")) is not None:
                bias = bias.repeat_interleave(integers_on(x.device, among_all), dim=0, output_size=len(x))
                result = result + (bias if routing is None else bias * routing[:, None]).to(x.dtype)
            return result + terms[index][number](x, own) if index in terms else result

        def run(number: int, x: Tensor, routing: Tensor) -> Tensor:
            inner = self.gate(project(0, number, x), project(1, number, x))
            return project(2, number, (inner * routing[:, None]).to(x.dtype), routing)

        if len(slices) == 1:
            return run(0, rows, weights)
        lengths = list(map(sum, slices))
        return torch.cat(list(map(run, range(len(slices)), rows.split(lengths), weights.split(lengths))))

    def _fusable(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> list[cpu.Matrices]:
        """Each projection's W, A and B, if one call of the CPU kernel should run the layer."""
        is_few = 0 < choices.numel() <= FUSED_MAX_ROWS * self.num_experts
        if torch.is_grad_enabled() or not (self._is_plain and is_few and hidden.is_cpu and weights.is_cpu):
            return []
        found = cpu.once_if_steady(self._projections)
        fits = found and hidden.shape == (len(choices), found[0].n_in) and weights.shape == choices.shape
        return found if fits else []  # The kernel checks no bounds, and the other path says what is wrong.

    def _projections(self) -> list[cpu.Matrices]:
        found: list[cpu.Matrices] = []
        stacks: Any = self.stacks
        loras: Any = dict(self.loras.items())
        for index, stack in enumerate(stacks):
            own = stack.matrices(), *(lora.matrices() if (lora := loras.get(str(index))) else ())
            if not (stack.uses_cpu_kernels and all(one.is_fusable for one in own)):
                return []
            found += (*own, *cpu.NO_LORA)[:3]
        return found
