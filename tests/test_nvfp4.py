import os
import subprocess
import sys

import pytest
import torch
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

from policy import nvfp4
from policy.kernels import cpu
from tests.oracle import decode_nvfp4


@pytest.fixture(params=["vector", "portable"])
def kernel(request, monkeypatch):
    if request.param == "vector" and not cpu.HAS_VECTOR_PATH:
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(cpu, "HAS_VECTOR_PATH", request.param == "vector")


def random_stack(experts, n_out, n_in):
    """Any code, and any finite scale from 0 up, subnormal ones included."""
    torch.manual_seed(n_in)
    codes = torch.randint(256, (experts, n_out, n_in // 2), dtype=torch.uint8)
    scales = torch.randint(0x7F, (experts, n_out, n_in // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
    global_scales = torch.rand(experts) / 1000
    dense = torch.stack([decode_nvfp4(*parts) for parts in zip(codes, scales, global_scales, strict=True)])
    return nvfp4.Nvfp4Stack(codes, scales, global_scales), dense


@pytest.mark.parametrize("n_in", [16, 32, 48, 64, 80, 160, 240, 1024])
def test_product_and_input_gradient_match_dense_weights(kernel, n_in):
    counts = [1, 0, 2, 3, 4, 7, nvfp4.FUSED_MAX_ROWS, nvfp4.FUSED_MAX_ROWS + 1]
    stack, dense = random_stack(len(counts), 21, n_in)
    rows = torch.randn(sum(counts), n_in, requires_grad=True)
    expected = torch.cat([part @ weight.T for part, weight in zip(rows.split(counts), dense, strict=True)])
    result, upstream = stack(rows, counts), torch.randn_like(expected)
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(y, rows, upstream)[0] for y in (result, expected)))


def test_every_code_under_every_scale_decodes_exactly(kernel):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(0x7F, 1)
    scales = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    expected = decode_nvfp4(codes, scales, 0.25)
    stack = nvfp4.Nvfp4Stack(codes[None], scales[None], torch.tensor([0.25]))
    assert stack(torch.eye(16), [16]).T.equal(expected)
    assert stack.multiply(torch.eye(0x7F), [0x7F], transpose=False).equal(expected)
    assert nvfp4.decode(codes, scales, torch.tensor(0.25)).equal(expected)


def test_few_rows_decode_nothing_and_many_decode_only_routed_experts(monkeypatch):
    stack, _ = random_stack(4, 16, 64)
    stack(torch.zeros(1, 64), [1, 0, 0, 0])  # Compiles the portable kernel, if that is the one in use.
    decoded = []
    monkeypatch.setattr(cpu, "dequantize", lambda codes, *rest: decoded.append(codes.ctypes.data))
    stack(torch.zeros(102, 64), [2, 0, 100, 0])
    assert decoded == [stack.codes[2].data_ptr()]


def test_a_processor_without_avx2_gets_the_portable_kernel(tmp_path):
    script = """
import numpy as np
from policy.kernels import cpu
y = np.zeros((1, 1), np.float32)
ones, one = np.full((1, 1, 8), 0x22, np.uint8), np.full((1, 1, 1), 0x38, np.uint8)
cpu.fused_multiply(ones, one, np.float32([2]), [(0, 0, 1)], np.ones((1, 16), np.float32), y)
print(cpu.HAS_VECTOR_PATH, y.item())"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "False 32.0\n"


def test_rows_that_do_not_fit_the_stack_are_refused():
    stack, _ = random_stack(2, 16, 64)
    for rows, counts in [(torch.zeros(2, 48), [1, 1]), (torch.zeros(2, 64), [1, 2]), (torch.zeros(2, 64), [0, 1, 1])]:
        with pytest.raises(ValueError, match="cannot multiply"):
            stack(rows, counts)


def test_encoding_rounds_to_the_nearest_code_and_ties_to_even():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    weight = torch.tensor([ties + [-tie for tie in ties]])
    codes, scales = nvfp4.encode(weight, torch.tensor(1.0))
    rounded = [0, 1, 1, 2, 2, 4, 4, 6]
    assert decode_nvfp4(codes, scales, 1.0).tolist() == [rounded + [-value for value in rounded]]

    torch.manual_seed(0)
    weight = torch.randn(64, 64)
    global_scale = nvfp4.global_scale_for(weight)
    codes, scales = nvfp4.encode(weight, global_scale)
    steps = (scales.float() * global_scale).repeat_interleave(16, dim=1)
    assert decode_nvfp4(codes, scales, global_scale).equal(FP4_E2M1_DATA.cast_to_fp4(weight / steps) * steps)
    assert scales.float().max() == 448


def test_an_all_zero_matrix_encodes_to_zeros():
    weight = torch.zeros(2, 32)
    global_scale = nvfp4.global_scale_for(weight)
    assert decode_nvfp4(*nvfp4.encode(weight, global_scale), global_scale).equal(weight)


def test_casting_a_stack_rounds_no_scale():
    stack, _ = random_stack(1, 16, 32)
    rows = torch.randn(3, 32)
    before = stack(rows, [3])
    assert stack.to(torch.bfloat16)(rows, [3]).equal(before)
