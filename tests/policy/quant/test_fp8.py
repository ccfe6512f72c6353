from itertools import product

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from nibble.policy.kernels import plain
from nibble.policy.quant import fp8


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
def test_every_value_decodes_as_in_transformers(scale_dtype):
    torch.manual_seed(0)
    values = torch.randint(256, (256, 384), dtype=torch.uint8).view(torch.float8_e4m3fn)
    scales = torch.rand(2, 3).to(scale_dtype)
    expected = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    torch.testing.assert_close(fp8.decode(values, scales, (128, 128)), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "block"),
    [((256, 128), (128, 128)), ((130, 300), (128, 128)), ((5, 7), (128, 128)), ((19, 70), (4, 16)), ((9, 64), (1, 32))],
)
@pytest.mark.parametrize("chunk", [200, plain.CPU_CHUNK])
def test_each_block_is_scaled_by_its_own_largest_weight(monkeypatch, shape, block, chunk):
    monkeypatch.setattr(plain, "CPU_CHUNK", chunk)
    torch.manual_seed(0)
    weight = torch.randn(shape[::-1], dtype=torch.bfloat16, requires_grad=True).T
    values, scales = fp8.encode(weight, block)
    decoded = fp8.decode(values, scales, block)
    assert (values.dtype, scales.dtype, decoded.dtype) == (torch.float8_e4m3fn, torch.float32, torch.float32)
    assert values.shape == shape and scales.shape == (-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    for i, j in product(*map(range, scales.shape)):
        at = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
        scale = weight[at].float().abs().max() / 448
        rounded = (weight[at].float() / scale).to(torch.float8_e4m3fn).float()
        assert scales[i, j] == scale and values[at].float().equal(rounded) and decoded[at].equal(rounded * scale)


def test_ties_round_to_even():
    weight = torch.tensor([[448, 17, 19, -21, 432, 2**-10, 3 * 2**-10]])
    assert fp8.decode(*fp8.encode(weight)).tolist() == [[448, 16, 20, -20, 448, 0, 2**-8]]


def test_an_all_zero_matrix_encodes_to_zeros():
    values, scales = fp8.encode(torch.zeros(3, 200))
    assert not values.float().any() and scales.tolist() == [[1, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_of_any_magnitude_decode_to_finite_neighbours(dtype):
    torch.manual_seed(0)
    info = torch.finfo(dtype)
    for largest in [info.tiny * info.eps, info.tiny / 2, info.tiny, info.tiny * 1e6, 0.02, info.max / 3, info.max]:
        weight = ((2 * torch.rand(8, 64) - 1) * torch.logspace(0, -7, 8)[:, None] * largest).to(dtype)
        weight[0, 0], weight[1] = largest, 0
        values, scales = fp8.encode(weight, (1, 64))
        decoded = fp8.decode(values, scales, (1, 64))
        assert decoded.isfinite().all() and (scales > 0).all() and not decoded[1].any()
        bound = weight.double().abs() / 16 + scales.double() * 2**-10  # Half a step, normal and subnormal.
        assert ((decoded.double() - weight.double()).abs() <= bound).all()


def test_encoding_stays_on_the_weights_device():
    assert fp8.decode(*fp8.encode(torch.empty(130, 40, device="meta"))).is_meta


@pytest.mark.parametrize(
    ("encoding", "scale_shape", "args"),
    [
        (fp8.TensorFp8(), (), {"strategy": "tensor"}),
        (fp8.TensorFp8(), (1,), {"strategy": "tensor"}),
        (fp8.ChannelFp8(), (24, 1), {"strategy": "channel"}),
        (fp8.BlockFp8((8, 16), "_scale"), (3, 5), {"strategy": "block", "block_structure": [8, 16]}),
    ],
)
def test_each_kind_of_scale_decodes_as_in_compressed_tensors(encoding, scale_shape, args):
    torch.manual_seed(0)
    parts = {"": torch.randn(24, 80).to(torch.float8_e4m3fn), "_scale": torch.rand(scale_shape)}
    expected = dequantize(parts[""], parts["_scale"], args=QuantizationArgs(num_bits=8, type="float", **args))
    assert (encoding.headers((24, 80))["_scale"][0] or (1,)) == (scale_shape or (1,))
    assert encoding.form is None and encoding.is_sound(parts) and encoding.decode(parts, (24, 80)).equal(expected)
