"""One projection of GLM-5.2's experts on a GPU, against dense bf16 `grouped_mm` and dequantizing each expert in turn.

MXFP4 and INT4 are also timed against NVFP4. A time includes the host's work.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.core.errors import InputError
from nibble.policy.kernels.plain import integers_on
from nibble.policy.layers.kernel_check import check_product, random_stack
from nibble.policy.matmul import TRANSFORMER_ENGINE, TRITON
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.stacks import PORTABLE, Matmul, PackedStack

from support.contest import OURS, Scores, require_close, take_turns

EXPERTS, MATRIX, TOP_K, ROUNDS = 256, (2048, 6144), 8, 7  # The gate projection.
CASES = [(64, True, 1.0), (16_384, True, 1.25), (16_384, False, 1.25)]  # Tokens, whether forward, and the target.
FORMAT_TARGET = 1.15
Product = Callable[[Tensor, list[int], bool], Tensor]


def packed_product(stack: PackedStack, matmul: Matmul, rows: Tensor, counts: list[int], forward: bool) -> Tensor:
    stack.matmul = matmul
    return stack.multiply(rows, counts, forward)


def dense_product(weights: Tensor, rows: Tensor, counts: list[int], forward: bool) -> Tensor:
    ends = integers_on(rows.device, list(accumulate(counts)))
    return F.grouped_mm(rows, weights.mT if forward else weights, offs=ends)


def measure(
    products: dict[str, Product], rows: Tensor, forward: bool, should_agree: bool = True
) -> dict[str, list[float]]:
    counts: list[int] = []

    def route() -> None:
        choices = torch.rand(len(rows) // TOP_K, EXPERTS).topk(TOP_K).indices
        counts[:] = choices.flatten().bincount(minlength=EXPERTS).tolist()

    def run(product: Product) -> Tensor:
        result = product(rows, counts, forward)
        result[0, 0].item()  # Waits for the GPU.
        return result

    def check(results: dict[str, Tensor]) -> None:
        for name, result in results.items() if should_agree else ():
            error = float((result - results[OURS]).norm(dtype=torch.float32) / results[OURS].norm(dtype=torch.float32))
            require_close(
                f"{name} and {OURS}", error, 0.2 if name == TRANSFORMER_ENGINE.name else 2e-2
            )  # It rounds rows.

    return take_turns({name: partial(run, product) for name, product in products.items()}, ROUNDS, check, route)


def has_fp4_kernel(form: str, device: torch.device) -> bool:
    if form != "nvfp4" or device.type != "cuda" or torch.cuda.get_device_capability()[0] < 10:
        return False
    try:
        check_product(TRANSFORMER_ENGINE, form, MATRIX, torch.bfloat16, device)
    except InputError as error:
        print(f"left out: {error}", file=sys.stderr)
        return False
    return True


def compare(scores: Scores, form: str, kernel: Matmul, device: torch.device) -> None:
    stack = random_stack(form, EXPERTS, MATRIX, torch.Generator(device).manual_seed(0))
    dense = torch.empty(stack.shape, dtype=torch.bfloat16, device=device)
    for expert, matrix in enumerate(dense):
        matrix.copy_(stack.matrix(expert))
    products: dict[str, Product] = {
        OURS: partial(packed_product, stack, kernel),
        "dequantizing each expert": partial(packed_product, stack, PORTABLE),
        "dense bf16": partial(dense_product, dense),
    }
    fp4 = (
        {TRANSFORMER_ENGINE.name: partial(packed_product, stack, TRANSFORMER_ENGINE)}
        if has_fp4_kernel(form, device)
        else {}
    )
    for tokens, forward, target in CASES:
        rows = torch.randn(tokens * TOP_K, MATRIX[forward], dtype=torch.bfloat16, device=device)
        seconds = measure({**products, **(fp4 if forward else {})}, rows, forward)
        case = f"{form}, {tokens:,} tokens, {'forward' if forward else 'input gradient'}"
        scores.costs(case, seconds, "dense", target)
        scores.faster(case, seconds, "dequantizing")
        if fp4 and forward:
            scores.costs(case, seconds, TRANSFORMER_ENGINE.name)


def compare_formats(scores: Scores, kernel: Matmul, device: torch.device) -> None:
    stacks = {
        form: random_stack(form, EXPERTS, MATRIX, torch.Generator(device).manual_seed(0))
        for form in ("nvfp4", "mxfp4", "int4")
    }
    for tokens, forward, _ in CASES:
        rows = torch.randn(tokens * TOP_K, MATRIX[forward], dtype=torch.bfloat16, device=device)
        products: dict[str, Product] = {form: partial(packed_product, stack, kernel) for form, stack in stacks.items()}
        seconds = measure(products, rows, forward, should_agree=False)
        for form in ("mxfp4", "int4"):
            case = f"{form}, {tokens:,} tokens, {'forward' if forward else 'input gradient'}"
            scores.costs(case, {OURS: seconds[form], "nvfp4": seconds["nvfp4"]}, "nvfp4", FORMAT_TARGET)


def main() -> None:
    if not torch.cuda.is_available():
        print("skipped: the Triton kernel needs a CUDA GPU, and torch finds none")
        return
    torch.manual_seed(0)
    print(
        f"\n{EXPERTS} experts of {list(MATRIX)}, top-{TOP_K}. {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    scores = Scores()
    device = torch.device("cuda", torch.cuda.current_device())
    for form in FORMATS:
        compare(scores, form, TRITON, device)
    compare_formats(scores, TRITON, device)
    scores.finish()


if __name__ == "__main__":
    main()
