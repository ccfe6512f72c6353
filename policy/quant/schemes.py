"""The encodings that a checkpoint's scheme stands for."""

from nibble.policy.quant.encodings import Plain
from nibble.policy.quant.fp8 import BlockFp8, ChannelFp8, TensorFp8
from nibble.policy.quant.int4 import Int4
from nibble.policy.quant.mxfp4 import Mxfp4
from nibble.policy.quant.nf4 import Nf4
from nibble.policy.quant.nvfp4 import CompressedTensors, ModelOpt
from nibble.policy.quant.quantization_config import Kind, Scheme
from nibble.policy.quant.storage import Storage


def encodings_of(scheme: Scheme) -> list[Plain]:
    return [_encoding(scheme.kind, storage) for storage in scheme.storages]


def _encoding(kind: Kind, storage: Storage) -> Plain:
    scales = "_scale_inv" if kind == "fp8" else "_scale"
    match storage:
        case Storage("nvfp4"):
            return ModelOpt() if kind == "modelopt" else CompressedTensors()
        case Storage("nf4"):
            return Nf4()
        case Storage("mxfp4"):
            return Mxfp4()
        case Storage("int4", (_, int(group))):
            return Int4(group)
        case Storage(_, (int(rows), int(columns))):
            return BlockFp8((rows, columns), scales)
    return ChannelFp8() if storage.scaled_by == "channel" else TensorFp8(scales)
