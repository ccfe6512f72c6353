"""Our shards against the safetensors library."""

import pytest
import safetensors.torch
import torch

from nibble.policy.lora.shards import as_shard, checksum_of, factors_of, parts_of_shard


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_reads_what_the_other_wrote(dtype):
    layer = {"b": torch.randn(3, 5, 7).to(dtype), "a": torch.randn(3, 1).to(dtype).T}
    theirs = safetensors.torch.save({name: factor.contiguous() for name, factor in layer.items()})
    for found in safetensors.torch.load(as_shard(layer)), factors_of(theirs), factors_of(as_shard(layer)):
        torch.testing.assert_close(found, layer, atol=0, rtol=0)


def test_the_checksum_sees_one_bit_a_name_and_a_shape():
    zeros, flipped = torch.zeros(4, 6), torch.zeros(4, 6)
    flipped[3, 5] = -0.0
    layers = [{"a": zeros}, {"a": flipped}, {"b": zeros}, {"a": zeros.T}]
    checksums = [checksum_of([as_shard(layer)]) for layer in layers]
    assert len(set(checksums)) == 4 and checksums == [checksum_of(parts_of_shard(layer)) for layer in layers]
