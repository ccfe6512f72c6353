"""The AVX-512 inner loops for 4-bit weights, on any x86 processor: compiled for it, and run with a slow lookup."""

import ctypes
from functools import partial

import pytest
import torch
from llvmlite import binding, ir

from nibble.policy.kernels.cpu import avx2, avx512
from nibble.policy.kernels.cpu.tiles import I32, I64, REAL, Operands
from tests.policy.kernels.test_stacks import PACKED, random_int4

ROWS, LINES = 2, 5
MAKERS = [*PACKED, partial(random_int4, dtype=torch.float16), partial(random_int4, group=64, dtype=torch.float32)]

pytestmark = [
    pytest.mark.skipif(not avx2.is_supported(), reason="this processor has no AVX2"),
    pytest.mark.parametrize("make", MAKERS),
]


def compiled(tile, processor):
    """A module whose function `tile` takes the `Operands`, and a machine for it."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * (len(Operands._fields) - 1) + [REAL]), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    tile(builder, Operands(*function.args), ROWS).emit()
    builder.ret_void()
    machine = binding.Target.from_default_triple().create_target_machine(processor, jit=True)
    parsed, passes = binding.parse_assembly(str(module)), binding.create_pipeline_tuning_options(2)
    optimizer = binding.create_pass_builder(machine, passes)
    optimizer.getModulePassManager().run(parsed, optimizer)
    return parsed, machine


def test_it_compiles_to_one_instruction_for_16_lookups(make):
    module, machine = compiled(avx512.TILES[make(1, 2, 64)[0].matrices().kind], "skylake-avx512")
    assembly = machine.emit_assembly(module)
    assert "vpinsrw\t$7" not in assembly  # Scales that are put in lane by lane.
    lookups = [line for line in assembly.splitlines() if "vpermps" in line or "vpermd" in line]
    assert sum("zmm" in line for line in lookups) >= 8  # Four for each of two lines.


def test_it_matches_dense_weights_with_that_instruction_spelled_out(make):
    torch.manual_seed(0)
    n_in = 192 if make is MAKERS[-1] else 160
    (stack, dense), x, y = make(1, LINES + 1, n_in), torch.randn(ROWS, n_in), torch.zeros(ROWS, LINES)
    weights = stack.matrices()

    class Tile(avx512.TILES[weights.kind]):
        def call(self, name, returns, *args, **flags):
            if "permvar" not in name:
                return super().call(name, returns, *args, **flags)
            b, (table, indices), result = self.builder, args, returns(None)
            for lane in map(I32, range(16)):
                value = b.extract_element(table, b.and_(b.extract_element(indices, lane), I32(15)))
                result = b.insert_element(result, value, lane)
            return result

    engine = binding.create_mcjit_compiler(*compiled(Tile, "haswell"))
    engine.finalize_object()
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 10, ctypes.c_float)(engine.get_function_address("tile"))
    rows, factor = avx2.interleaved.py_func(x.numpy()), stack.parts()[2].item() if weights.global_scales else 1.0
    places = rows.ctypes.data, rows.strides[0], y.data_ptr(), 4 * LINES
    run(weights.values, weights.scales, weights.scale_shift, 1, LINES, n_in, *places, factor)
    torch.testing.assert_close(y, x @ dense[0, 1:].T, atol=1e-4, rtol=1e-5)
