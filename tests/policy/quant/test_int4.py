import pytest
import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

from nibble.policy.cuts import shape_of
from nibble.policy.quant.int4 import Int4

SHAPE = (10, 384)


def stored(group=32, dtype=torch.bfloat16):
    """As compressed-tensors writes it and, with the scales widened so that nothing is rounded, reads it."""
    torch.manual_seed(0)
    args = QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=group, symmetric=True)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    scales = torch.randn(SHAPE[0], SHAPE[1] // group).to(dtype)
    state = PackedQuantizationCompressor.compress({"weight": 4 * torch.randn(SHAPE), "weight_scale": scales}, scheme)
    expected = PackedQuantizationCompressor.decompress(state | {"weight_scale": scales.float()}, scheme)["weight"]
    return {name.removeprefix("weight"): part for name, part in state.items()}, expected


def packed(encoding, parts, shape):
    return encoding.pack({suffix: part[None] for suffix, part in parts.items()}, shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("group", [32, 128])
def test_it_decodes_as_in_compressed_tensors_and_stays_in_its_bytes(group, dtype):
    (parts, expected), encoding = stored(group, dtype), Int4(group)
    assert {suffix: part.shape for suffix, part in parts.items()} == {
        suffix: shape for suffix, (shape, _) in encoding.headers(SHAPE).items()
    }
    stack = packed(encoding, parts, SHAPE).to(torch.bfloat16)
    assert encoding.is_sound(parts) and (parts["_scale"] < 0).any()
    assert encoding.decode(parts, SHAPE).equal(expected) and stack.matrix(0).equal(expected)
    assert sum(buffer.nbytes for buffer in stack.buffers()) == parts["_packed"].nbytes + parts["_scale"].nbytes


@pytest.mark.parametrize("columns", [slice(128, 256), slice(192, 384), slice(96, 192)])
@pytest.mark.parametrize("group", [32, 128])
def test_a_cut_holds_that_part_of_the_matrix_even_inside_a_large_group(group, columns):
    (parts, expected), cut = stored(group), (slice(3, 8), columns)
    assert packed(Int4(group), Int4(group).cut(parts, SHAPE, cut), shape_of(cut)).matrix(0).equal(expected[cut])


@pytest.mark.parametrize("scale", [torch.nan, -torch.inf])
def test_a_scale_that_is_not_finite_is_unsound(scale):
    parts, _ = stored()
    parts["_scale"][2, 1] = scale
    assert not Int4().is_sound(parts)


def test_groups_that_the_kernels_cannot_read_are_named():
    assert Int4(128).misfit(SHAPE) is None and "multiple of 256" in Int4(256).misfit(SHAPE)
    assert "not of 16" in Int4(16).misfit(SHAPE) and "not of 96" in Int4(96).misfit(SHAPE)
