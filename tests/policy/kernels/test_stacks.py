import copy
import os
import subprocess
import sys
from functools import partial

import bitsandbytes.functional as bnb
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.quant import stacks
from nibble.policy.quant.int4 import Int4Stack
from nibble.policy.quant.mxfp4 import Mxfp4Stack
from nibble.policy.quant.nf4 import Nf4Stack
from nibble.policy.quant.nvfp4 import Nvfp4Stack
from nibble.policy.quant.stacks import FUSED_MAX_ROWS, DenseStack, PackedStack, Stack
from tests.support.models.oracle import decode_nvfp4

COUNTS = [1, 0, 2, 3, 4, 7, FUSED_MAX_ROWS, FUSED_MAX_ROWS + 1]


def random_nvfp4(experts, n_out, n_in):
    """Any code, and any finite scale from 0 up, subnormal ones included."""
    codes = torch.randint(256, (experts, n_out, n_in // 2), dtype=torch.uint8)
    scales = torch.randint(0x7F, (experts, n_out, n_in // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
    global_scales = torch.rand(experts) / 1000
    dense = torch.stack([decode_nvfp4(*parts) for parts in zip(codes, scales, global_scales, strict=True)])
    return Nvfp4Stack(codes, scales, global_scales), dense


def random_nf4(experts, n_out, n_in):
    blocks = experts * n_out * n_in // 64
    codes, state = bnb.quantize_4bit(torch.randn(blocks, 64) * torch.rand(blocks, 1), blocksize=64, quant_type="nf4")
    stack = Nf4Stack(codes.view(experts, -1), state.absmax.view(experts, -1), (n_out, n_in))
    return stack, bnb.dequantize_4bit(codes, state).view(experts, n_out, n_in)


def random_mxfp4(experts, n_out, n_in):
    blocks = torch.randint(256, (experts, n_out, n_in // 32, 16), dtype=torch.uint8)
    scales = torch.randint(115, 126, blocks.shape[:-1], dtype=torch.uint8)
    return Mxfp4Stack(blocks, scales), convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT


def random_int4(experts, n_out, n_in, group=32, dtype=torch.bfloat16):
    """Scales of both signs. In fp16 some are subnormal."""
    values, shape = torch.randint(-8, 8, (experts, n_out, n_in), dtype=torch.int8), (experts, n_out, n_in // group)
    scales = (torch.randn(shape) * torch.rand(shape) ** 4 / 8).to(dtype)
    return Int4Stack(pack_to_int32(values, 4), scales), values * scales.float().repeat_interleave(group, -1)


def random_dense(experts, n_out, n_in):
    weights = torch.randn(experts, n_out, n_in, dtype=torch.bfloat16)
    return DenseStack(weights), weights.float()


PACKED = [random_nvfp4, random_nf4, random_mxfp4, random_int4]
OTHER_INT4 = [
    partial(random_int4, group=group, dtype=dtype)
    for group, dtype in [(128, torch.bfloat16), (32, torch.float16), (64, torch.float16), (32, torch.float32)]
]
any_stack = pytest.mark.parametrize("make", [*PACKED, random_dense])
packed_stack = pytest.mark.parametrize("make", PACKED)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["vector", "portable", "off the cpu"])
def kernel(request, monkeypatch):
    if request.param == "vector" and not cpu.HAS_VECTOR_PATH:
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(cpu, "HAS_VECTOR_PATH", request.param == "vector")
    if request.param == "off the cpu":
        monkeypatch.setattr(PackedStack, "_product", Stack._product)


def product(rows, dense):
    return torch.cat([part @ weight.T for part, weight in zip(rows.split(COUNTS), dense, strict=True)])


def result_and_gradient(function, rows):
    rows = rows.clone().requires_grad_()
    result = function(rows)
    upstream = torch.arange(result.numel()).sin().view_as(result).to(result.dtype)
    return result, torch.autograd.grad(result, rows, upstream)[0]


@pytest.mark.parametrize(
    ("make", "n_out", "n_in"),
    [(random_nvfp4, 21, n_in) for n_in in (16, 32, 48, 64, 80, 160, 240, 1040)]
    + [(random_nf4, 20, n_in) for n_in in (16, 32, 48, 64, 80, 160, 240, 1040)]
    + [(random_nf4, 3, 128), (random_nf4, 8, 24), (random_nf4, 8, 40), (random_nf4, 16, 100), (random_nf4, 64, 33)]
    + [(make, 21, n_in) for make in (random_mxfp4, random_int4) for n_in in (32, 64, 96, 1440)]
    + list(zip(OTHER_INT4, [21] * 4, [384, 96, 192, 160], strict=True))
    + [(random_dense, 5, 7)],
)
def test_product_and_input_gradient_match_dense_weights(kernel, make, n_out, n_in):
    stack, dense = make(len(COUNTS), n_out, n_in)
    assert stack.shape == dense.shape
    assert torch.stack([stack.matrix(expert) for expert in range(len(COUNTS))]).equal(dense)
    rows = torch.randn(n_in, sum(COUNTS)).T
    expected = result_and_gradient(lambda x: product(x, dense), rows)
    torch.testing.assert_close(result_and_gradient(lambda x: stack(x, COUNTS), rows), expected, atol=1e-4, rtol=1e-5)


def test_every_nvfp4_code_under_every_scale_is_multiplied_exactly(kernel):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(0x7F, 1)
    scales = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    expected = decode_nvfp4(codes, scales, 0.25)
    stack = Nvfp4Stack(codes[None], scales[None], torch.tensor([0.25]))
    assert stack(torch.eye(16), [16]).T.equal(expected)
    assert stack.multiply(torch.eye(0x7F), [0x7F], transpose=False).equal(expected)


@pytest.mark.parametrize("make", [random_mxfp4, random_int4, *OTHER_INT4])
def test_mxfp4_and_int4_weights_are_multiplied_exactly(kernel, make):
    stack, dense = make(1, 20, 128)
    assert torch.cat([stack(rows, [16]) for rows in torch.eye(128).split(16)]).T.equal(dense[0])
    assert stack.multiply(torch.eye(20), [20], transpose=False).equal(dense[0])


@pytest.mark.parametrize(("make", "n_in"), [*((make, 96) for make in PACKED), (random_nf4, 40)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_a_large_matrix_is_decoded_a_band_at_a_time(kernel, monkeypatch, make, n_in, dtype, tolerance):
    monkeypatch.setattr(stacks, "CPU_BAND", 64 * n_in)
    (stack, dense), rows = make(2, 1000, n_in), torch.randn(40, n_in, dtype=dtype)
    expected = result_and_gradient(lambda x: (x.float() @ dense[1].T).to(dtype), rows)
    with Operations() as operations:
        found = result_and_gradient(lambda x: stack(x, [0, 40]), rows)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=tolerance * theirs.abs().max().item(), rtol=0)
    weights = [tensors[1 + ("addmm" in name)] for name, tensors in operations.seen if "mm" in name]
    assert max(band.untyped_storage().nbytes() for band in weights) <= 4 * 64 * n_in


def test_nf4_weights_are_multiplied_exactly_where_blocks_cross_rows(kernel):
    stack, dense = random_nf4(1, 20, 112)
    assert torch.cat([stack(rows, [16]) for rows in torch.eye(112).split(16)]).T.equal(dense[0])
    assert stack.multiply(torch.eye(20), [20], transpose=False).equal(dense[0])


@any_stack
def test_bf16_rows_give_bf16_results(kernel, make):
    stack, dense = make(len(COUNTS), 8, 32)
    rows = torch.randn(sum(COUNTS), 32, dtype=torch.bfloat16)
    expected = result_and_gradient(lambda x: product(x.float(), dense).bfloat16(), rows)
    torch.testing.assert_close(result_and_gradient(lambda x: stack(x, COUNTS), rows), expected, atol=0.05, rtol=0.02)


@any_stack
def test_autocast_and_checkpointing_change_nothing(kernel, make):
    stack, _ = make(len(COUNTS), 8, 32)
    rows = torch.randn(sum(COUNTS), 32)
    expected = result_and_gradient(lambda x: stack(x, COUNTS).sin(), rows)
    with torch.autocast("cpu"):
        found = result_and_gradient(
            lambda x: checkpoint(lambda x: stack(x, COUNTS).sin(), x, use_reentrant=False), rows
        )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@any_stack
def test_autograd_saves_no_tensor(kernel, make):
    stack, saved = make(2, 8, 32)[0], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        result = stack(torch.randn(40, 32, requires_grad=True), [1, 39])
    assert result.requires_grad and not saved


@any_stack
def test_no_rows_give_no_rows(kernel, make):
    stack, _ = make(2, 8, 32)
    result, gradient = result_and_gradient(lambda x: stack(x, [0, 0]), torch.zeros(0, 32))
    assert (result.shape, gradient.shape) == ((0, 8), (0, 32))


@any_stack
def test_copying_casting_and_reloading_keep_the_weights(make):
    (stack, _), (other, _) = make(len(COUNTS), 8, 32), make(len(COUNTS), 8, 32)
    rows = torch.randn(sum(COUNTS), 32)
    expected = stack(rows, COUNTS)
    other(rows, COUNTS)
    other.to("meta").to_empty(device="cpu").load_state_dict(stack.state_dict())
    twin = copy.deepcopy(stack).to(torch.bfloat16)
    for buffer in stack.buffers():
        buffer.zero_()
    assert other(rows, COUNTS).equal(expected) and twin(rows, COUNTS).equal(expected)


class Operations(TorchDispatchMode):
    """Records the name of each operation, and the tensors that it is given."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((str(func), [arg for arg in args if isinstance(arg, torch.Tensor)]))
        return func(*args, **(kwargs or {}))


@any_stack
def test_another_device_needs_nothing_from_the_host_after_the_first_call(monkeypatch, make):
    stack = make(2, 8, 32)[0].to("meta")  # Reading a meta tensor's value raises.
    rows = torch.empty(5, 32, dtype=torch.bfloat16, device="meta")
    stack(rows, [2, 3])
    monkeypatch.delattr(torch, "tensor")
    with Operations() as operations:
        result = stack.multiply(stack(rows, [2, 3]), [2, 3], transpose=False)
    assert (result.shape, result.dtype, result.device) == (rows.shape, rows.dtype, rows.device)
    assert all(tensor.is_meta for _, tensors in operations.seen for tensor in tensors)


def test_dense_weights_of_the_rows_dtype_are_not_copied():
    stack, _ = random_dense(2, 8, 32)
    rows = torch.randn(3, 32, dtype=torch.bfloat16)
    with Operations() as operations:
        stack(rows, [0, 3])
    operands = [tensors[1].data_ptr() for name, tensors in operations.seen if name == "aten.mm.out"]
    assert operands == [stack.weights[1].data_ptr()]


@packed_stack
def test_few_rows_decode_nothing_and_many_decode_only_routed_experts(monkeypatch, make):
    stack, decoded = make(4, 16, 96)[0], []
    monkeypatch.setattr(cpu, "dequantize", lambda packed, expert, top, out: decoded.append(expert))
    stack(torch.zeros(102, 96), [2, 0, 100, 0])
    assert decoded == [2]


@pytest.mark.slow
def test_a_processor_without_avx2_gets_the_portable_kernel(tmp_path):
    script = """
import torch
from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.quant.nf4 import Nf4Stack
from nibble.policy.quant.nvfp4 import Nvfp4Stack
full = lambda byte, *shape: torch.full(shape, byte, dtype=torch.uint8)
nvfp4 = Nvfp4Stack(full(0x22, 1, 1, 32), full(0x38, 1, 1, 4), torch.ones(1))  # Each format's 1.
for stack in nvfp4, Nf4Stack(full(0xFF, 1, 32), torch.ones(1, 1), (1, 64)):
    print(cpu.HAS_VECTOR_PATH, stack(torch.ones(1, 64), [1]).item())"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "False 64.0\n" * 2


@any_stack
@pytest.mark.parametrize(
    ("width", "counts"), [(48, [1, 1]), (64, [1, 2]), (64, [1, 0]), (64, [0, 1, 1]), (64, [3, -1])]
)
def test_rows_that_do_not_fit_the_stack_are_refused(make, width, counts):
    stack, _ = make(2, 16, 64)
    with pytest.raises(ValueError, match="cannot multiply"):
        stack(torch.zeros(2, width), counts)
