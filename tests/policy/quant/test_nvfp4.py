import pytest
import torch
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

from nibble.policy.kernels import plain
from nibble.policy.quant import nvfp4
from tests.support.models.oracle import decode_nvfp4


def test_every_code_under_every_scale_decodes_exactly():
    codes = torch.arange(256, dtype=torch.uint8).repeat(0x7F, 1)
    scales = torch.arange(0x7F, dtype=torch.uint8)[:, None].repeat(1, 32).view(torch.float8_e4m3fn)
    assert nvfp4.decode(codes, scales, torch.tensor(0.3)).equal(decode_nvfp4(codes, scales, torch.tensor(0.3)))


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


def test_the_neighbours_of_a_tie_round_apart():
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    ties = (grid[:-1] + grid[1:]) / 2
    weight = torch.cat([ties.nextafter(grid[:-1]), ties.nextafter(grid[1:]), torch.tensor([6.0, 6.0])])
    expected = torch.cat([grid[:-1], grid[1:], torch.tensor([6.0, 6.0])])
    encoded = nvfp4.encode(torch.stack([weight, -weight]), torch.tensor(1.0))
    assert decode_nvfp4(*encoded, 1.0).equal(torch.stack([expected, -expected]))


def test_a_zero_block_gets_scale_one_and_a_faint_block_the_least_scale():
    weight = torch.tensor([[0.0] * 16 + [1e-6] * 16 + [-2688.0] * 16])
    global_scale = nvfp4.global_scale_for(weight)
    assert global_scale == 1
    assert nvfp4.encode(weight, global_scale)[1].float().tolist() == [[1, 2**-9, 448]]


def test_matrices_can_share_a_global_scale():
    assert nvfp4.global_scale_for(torch.ones(1, 16), torch.full((2, 16), -5376.0, dtype=torch.bfloat16)) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_of_any_magnitude_decode_to_finite_neighbours(dtype):
    torch.manual_seed(0)
    info = torch.finfo(dtype)
    for largest in [info.tiny * info.eps, info.tiny / 2, info.tiny, info.tiny * 1e6, 0.02, info.max / 3, info.max]:
        weight = ((2 * torch.rand(8, 64) - 1) * torch.logspace(0, -7, 8)[:, None] * largest).to(dtype)
        weight[0, 0], weight[1, :16] = largest, 0
        global_scale = nvfp4.global_scale_for(weight)
        assert global_scale > 0 and global_scale.reciprocal().isfinite()
        codes, scales = nvfp4.encode(weight, global_scale)
        decoded = nvfp4.decode(codes, scales, global_scale)
        assert decoded.isfinite().all() and decoded.equal(decode_nvfp4(codes, scales, global_scale))
        # The widest gap is a third of a block's range, and scales under 2^-6 are coarse.
        bound = weight.double().view(-1, 16).abs().amax(1, keepdim=True) / 5 + global_scale.double() * 2**-7
        assert ((decoded.double() - weight.double()).view(-1, 16).abs() <= bound).all()


def test_neither_chunks_nor_strides_change_the_bytes(monkeypatch):
    torch.manual_seed(0)
    weight = torch.randn(48, 37, requires_grad=True).T
    global_scale = nvfp4.global_scale_for(weight)
    codes, scales = nvfp4.encode(weight.contiguous(), global_scale)
    monkeypatch.setattr(plain, "CPU_CHUNK", 200)
    chunked = nvfp4.encode(weight, global_scale)
    assert chunked[0].equal(codes) and chunked[1].float().equal(scales.float())
    assert nvfp4.decode(*chunked, global_scale).equal(decode_nvfp4(codes, scales, global_scale))


def test_encoding_stays_on_the_weights_device():
    weight = torch.empty(4, 32, device="meta")
    global_scale = nvfp4.global_scale_for(weight)
    assert nvfp4.decode(*nvfp4.encode(weight, global_scale), global_scale).is_meta
