"""MXFP4 and INT4 against NVFP4 on the CPU kernels, and their bytes in memory against their file's.

Times are the process's CPU time on one thread, so that other work on the machine counts little.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.layers.kernel_check import random_stack
from nibble.policy.names import PROJECTIONS
from nibble.policy.quant.encodings import Plain
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.int4 import Int4
from nibble.policy.quant.mxfp4 import Mxfp4
from nibble.policy.quant.stacks import NUMBA, PORTABLE, PackedStack

from support.contest import OURS, Scores, announce, require_close, take_turns

EXPERTS, HIDDEN, INNER, TOP_K = 8, 2880, 1440, 4  # gpt-oss's experts, cut in two.
# Rows for each expert, whether forward, and rounds.
PRODUCTS = [(1, True, 40), (4, True, 30), (32, True, 10), (128, True, 7), (1, False, 15), (128, False, 7)]
ENCODINGS = {"mxfp4": Mxfp4(), "int4": Int4()}
TIME_TARGET, MEMORY_TARGET = 1.15, 1.02
_TYPES = {"U8": torch.uint8, "I32": torch.int32, "BF16": torch.bfloat16}


def make_stack(form: str, matrix: tuple[int, int]) -> PackedStack:
    return random_stack(form, EXPERTS, matrix, torch.Generator().manual_seed(0))


def report(scores: Scores, case: str, seconds: dict[str, list[float]]) -> None:
    for form in ENCODINGS:
        figures = {OURS: seconds[form], "NVFP4": seconds["nvfp4"]}
        scores.costs(f"{FORMATS[form].title}, {case}", figures, "NVFP4", TIME_TARGET)


def compare_products(scores: Scores, stacks: dict[str, PackedStack], count: int, forward: bool, rounds: int) -> None:
    rows = torch.randn(EXPERTS * count, stacks["nvfp4"].shape[1 + forward])
    products = {form: partial(stack.multiply, rows, [count] * EXPERTS, forward) for form, stack in stacks.items()}
    expected = {
        form: PORTABLE.product(stack, rows[-count:], [(EXPERTS - 1, 0, count)], forward)
        for form, stack in stacks.items()
    }

    def check(results: dict[str, Tensor]) -> None:
        for form, result in results.items():
            error = (result[-count:] - expected[form]).norm() / expected[form].norm()
            require_close(f"the {NUMBA.name} and portable products of {form}", float(error), 1e-5)

    seconds = take_turns(products, rounds, check, clock=time.process_time)
    report(scores, f"rows for each expert: {count}, {'forward' if forward else 'input gradient'}", seconds)


@torch.no_grad()
def compare_layers(scores: Scores, layers: dict[str, RoutedExperts], tokens: int) -> None:
    inputs: list[Tensor] = []

    def draw() -> None:
        weights, choices = torch.rand(tokens, EXPERTS).topk(TOP_K)
        inputs[:] = torch.randn(tokens, HIDDEN), choices, weights

    runs = {form: partial(lambda layer: layer(*inputs), layer) for form, layer in layers.items()}
    report(scores, f"a whole layer, tokens: {tokens}", take_turns(runs, 20, prepare=draw, clock=time.process_time))


def compare_bytes(scores: Scores, title: str, encoding: Plain) -> None:
    headers = encoding.headers((INNER, HIDDEN)).items()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "experts.safetensors")
        save_file({key: torch.ones(EXPERTS, *shape, dtype=_TYPES[types[0]]) for key, (shape, types) in headers}, path)
        stack, stored = encoding.pack(load_file(path), (INNER, HIDDEN)), path.stat().st_size
    held = sum(buffer.untyped_storage().nbytes() for buffer in stack.buffers())
    line = f"{title}: {held:,} bytes in memory, {held / stored:.4f}x the file's. Target {MEMORY_TARGET}x"
    scores.judge(line, held <= MEMORY_TARGET * stored)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    kernel = "vector" if cpu.HAS_VECTOR_PATH else "fallback"
    announce(f"{EXPERTS} experts of {HIDDEN} x {INNER}, top-{TOP_K}, on the {kernel} kernel and one thread")
    scores, matrices = Scores(), [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
    stacks = {form: [make_stack(form, matrix) for matrix in matrices] for form in ("nvfp4", *ENCODINGS)}
    for case in PRODUCTS:
        compare_products(scores, {form: own[0] for form, own in stacks.items()}, *case)
    layers = {form: RoutedExperts(dict(zip(PROJECTIONS, own, strict=True))) for form, own in stacks.items()}
    for tokens in (1, 16):
        compare_layers(scores, layers, tokens)
    for form, encoding in ENCODINGS.items():
        compare_bytes(scores, FORMATS[form].title, encoding)
    scores.finish()


if __name__ == "__main__":
    main()
