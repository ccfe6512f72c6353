import bitsandbytes.functional as bnb
import pytest
import torch

from nibble.policy.kernels import plain
from nibble.policy.quant import nf4


def check_against_bitsandbytes(weight):
    """Returns what `weight` decodes to."""
    codes, absmax = nf4.encode(weight)
    expected, state = bnb.quantize_4bit(weight.float().reshape(-1, 64), blocksize=64, quant_type="nf4")
    assert (codes.dtype, absmax.dtype) == (torch.uint8, torch.float32)
    assert codes.equal(expected.flatten()) and absmax.equal(state.absmax)
    decoded = nf4.decode(codes, absmax, weight.shape)
    assert decoded.equal(bnb.dequantize_4bit(expected, state).view(weight.shape))
    return decoded


@pytest.mark.parametrize("shape", [(1, 64), (7, 192), (20, 48), (24, 24), (16, 40), (48, 100), (192, 33), (128, 1)])
@pytest.mark.parametrize("chunk", [200, plain.CPU_CHUNK])
def test_bytes_and_values_are_those_of_bitsandbytes(monkeypatch, shape, chunk):
    monkeypatch.setattr(plain, "CPU_CHUNK", chunk)
    torch.manual_seed(0)
    check_against_bitsandbytes(torch.randn(shape))
    check_against_bitsandbytes(torch.randn(shape[::-1], dtype=torch.bfloat16, requires_grad=True).T)


def test_ties_and_their_neighbours_round_as_in_bitsandbytes():
    levels = bnb.get_4bit_type("nf4", device="cpu")
    points = torch.cat([levels, (levels[:-1] + levels[1:]) / 2, torch.linspace(-1, 1, 33)])
    points = torch.cat([points, points.nextafter(torch.tensor(1.0)), points.nextafter(torch.tensor(-1.0))])
    weight = torch.ones(len(points), 64)
    weight[:, 1] = points
    for absmax in (1, 0.3, 7):
        check_against_bitsandbytes(weight * absmax)


def test_an_all_zero_matrix_encodes_to_zeros():
    assert not check_against_bitsandbytes(torch.zeros(2, 64)).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_of_any_magnitude_decode_to_finite_neighbours(dtype):
    torch.manual_seed(0)
    info = torch.finfo(dtype)
    for largest in [info.tiny * info.eps, info.tiny / 2, info.tiny, info.tiny * 1e6, 0.02, info.max / 3, info.max]:
        weight = ((2 * torch.rand(8, 64) - 1) * torch.logspace(0, -7, 8)[:, None] * largest).to(dtype)
        weight[0, 0], weight[1] = largest, 0
        decoded = check_against_bitsandbytes(weight)
        bound = 0.152 * weight.double().abs().amax(1, keepdim=True) + 1e-38  # Half of the widest gap.
        assert decoded.isfinite().all() and ((decoded.double() - weight.double()).abs() <= bound).all()


def test_encoding_stays_on_the_weights_device():
    assert nf4.decode(*nf4.encode(torch.empty(4, 48, device="meta")), (4, 48)).is_meta
