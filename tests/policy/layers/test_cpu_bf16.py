"""Widened products, in a process of their own, because they change torch for the whole of one."""

import subprocess
import sys

CHECK = """
import torch
torch.ops.mkldnn._is_mkldnn_bf16_supported = lambda: False
from nibble.policy.layers.cpu_bf16 import widen_bf16_products
widen_bf16_products()

def results(x, weight, bias):
    leaves = [one.detach().requires_grad_() for one in (x, weight, bias)]
    x, weight, bias = leaves
    products = [x @ weight, torch.addmm(bias, x, weight, beta=2, alpha=0.5), x[None] @ weight[None]]
    if x.dtype == torch.bfloat16:
        products.append(torch.nn.functional.grouped_mm(x, weight.expand(2, -1, -1), offs=torch.tensor([2, 5]).int()))
    else:
        products.append(products[0])
    return [*products, *torch.autograd.grad(products[1].sum(), leaves)]

# Small whole numbers are summed exactly in fp32, and not in bf16.
torch.manual_seed(0)
operands = [torch.randint(-8, 9, shape) for shape in ((5, 600), (600, 8), (8,))]
exact = results(*(one.double() for one in operands))
assert torch.equal(exact[0].long(), operands[0] @ operands[1])
with torch.profiler.profile(record_shapes=True) as profile:
    narrow = results(*(one.bfloat16() for one in operands))
assert any(event.name == "aten::_to_copy" and event.input_dtypes[0] == "c10::BFloat16" for event in profile.events())
for got, wanted in zip(narrow, exact, strict=True):
    assert got.dtype == torch.bfloat16 and torch.equal(got, wanted.bfloat16())
"""


def test_a_product_and_its_gradients_are_the_exact_ones_rounded_once():
    subprocess.run([sys.executable, "-c", CHECK], check=True)
