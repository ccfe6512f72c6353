import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nibble.policy.quant.mxfp4 import Mxfp4

SHAPE = (10, 96)


def stored(experts=3):
    torch.manual_seed(0)
    headers = Mxfp4().headers((experts, *SHAPE))
    blocks = torch.randint(256, headers["_blocks"][0], dtype=torch.uint8)
    scales = torch.randint(253, headers["_scales"][0], dtype=torch.uint8)
    scales[:, 0, :2] = torch.tensor([0, 252])
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    return {"_blocks": blocks, "_scales": scales}, expected


def one(parts, expert):
    return {suffix: part[expert] for suffix, part in parts.items()}


def test_every_code_and_scale_decodes_as_in_transformers():
    parts, expected = stored(30)
    stack = Mxfp4().pack(parts, SHAPE).to(torch.bfloat16)
    assert Mxfp4().is_sound(parts) and expected.isfinite().all() and stack.shape == expected.shape
    assert sum(buffer.nbytes for buffer in stack.buffers()) == sum(part.nbytes for part in parts.values())
    for expert, matrix in enumerate(expected):
        assert Mxfp4().decode(one(parts, expert), SHAPE).equal(matrix) and stack.matrix(expert).equal(matrix)


def test_a_cut_holds_that_part_of_the_matrix():
    parts, expected = stored()
    cut = slice(3, 8), slice(32, 96)
    assert Mxfp4().decode(Mxfp4().cut(one(parts, 1), SHAPE, cut), (5, 64)).equal(expected[1][cut])


@pytest.mark.parametrize("scale", [253, 255])
def test_a_scale_that_is_nan_or_overflows_is_unsound(scale):
    parts, _ = stored()
    parts["_scales"][1, 2, 1] = scale
    assert Mxfp4().is_sound(one(parts, 0)) and not Mxfp4().is_sound(one(parts, 1))


def test_rows_must_be_whole_blocks():
    assert Mxfp4().misfit((7, 2880)) is None and "multiple of 32" in Mxfp4().misfit((64, 720))
