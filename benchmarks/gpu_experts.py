"""One projection of GLM-5.2's experts on a GPU: our kernels against the portable path and dense bf16 `grouped_mm`.

The contenders run in turn on the same inputs, so each round gives one ratio. A time includes the host's work.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from policy.errors import InputError
from policy.kernels.check import check_product, random_stack
from policy.kernels.plain import integers_on
from policy.matmul import TRANSFORMER_ENGINE, TRITON
from policy.stacks import PORTABLE, Matmul, PackedStack

EXPERTS, MATRIX = 64, (2048, 6144)  # One rank's gate projection at EP4.
CASES = [(32, True), (8192, True), (8192, False), (81920, True), (81920, False)]  # Rows, and whether forward.
ROUNDS = 7
Product = Callable[[Tensor, list[int], bool], Tensor]


def packed_product(stack: PackedStack, matmul: Matmul, rows: Tensor, counts: list[int], forward: bool) -> Tensor:
    stack.matmul = matmul
    return stack.multiply(rows, counts, forward)


def dense_product(weights: Tensor, rows: Tensor, counts: list[int], forward: bool) -> Tensor:
    ends = integers_on(rows.device, list(accumulate(counts)))
    return F.grouped_mm(rows, weights.mT if forward else weights, offs=ends)


def measure(products: dict[str, Product], rows: Tensor, forward: bool) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in products}
    for _ in range(ROUNDS + 1):
        counts = torch.randint(EXPERTS, (len(rows),)).bincount(minlength=EXPERTS).tolist()
        for name, product in products.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            product(rows, counts, forward)
            torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}  # The first round compiles and warms up.


def checked_kernels(form: str, device: torch.device) -> list[Matmul]:
    check_product(TRITON, form, MATRIX, torch.bfloat16, device)
    if form != "nvfp4" or torch.cuda.get_device_capability()[0] < 10:
        return [TRITON]
    try:
        check_product(TRANSFORMER_ENGINE, form, MATRIX, torch.bfloat16, device)
    except InputError as error:
        print(f"left out: {error}", file=sys.stderr)
        return [TRITON]
    return [TRITON, TRANSFORMER_ENGINE]


def compare(form: str, device: torch.device) -> None:
    kernels = checked_kernels(form, device)
    stack = random_stack(form, EXPERTS, MATRIX, torch.Generator(device).manual_seed(0))
    dense = torch.stack([stack.matrix(expert).bfloat16() for expert in range(EXPERTS)])
    products: dict[str, Product] = {one.name: functools.partial(packed_product, stack, one) for one in kernels}
    peers: dict[str, Product] = {
        "portable": functools.partial(packed_product, stack, PORTABLE),
        "dense bf16": functools.partial(dense_product, dense),
    }
    for count, forward in CASES:
        rows = torch.randn(count, MATRIX[forward], dtype=torch.bfloat16, device=device)
        seconds = measure(products | peers, rows, forward)
        for name in products if forward else [TRITON.name]:  # Every backward pass is Triton's.
            ratios = [f"{median_ratio(seconds[peer], seconds[name]):.2f}x {peer}" for peer in peers]
            case = f"{form}, {count:,} rows, {'forward' if forward else 'input gradient'}, {name}"
            print(f"{case}: {1000 * statistics.median(seconds[name]):.2f} ms, {', '.join(ratios)}")


def median_ratio(theirs: list[float], ours: list[float]) -> float:
    return statistics.median(their / our for their, our in zip(theirs, ours, strict=True))


def main() -> None:
    if not torch.cuda.is_available():
        print("skipped: this benchmark needs a CUDA GPU, and torch finds none")
        return
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {EXPERTS} experts of {list(MATRIX)}")
    print("each kernel's speed as a multiple of the peer's: the median")
    for form in ("nvfp4", "nf4"):
        compare(form, torch.device("cuda", torch.cuda.current_device()))


if __name__ == "__main__":
    main()
