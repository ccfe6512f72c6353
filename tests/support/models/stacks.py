"""A 4-bit stack, rebuilt from what its kernel is given."""

import torch

from nibble.policy.quant.int4 import Int4Stack
from nibble.policy.quant.mxfp4 import Mxfp4Stack
from nibble.policy.quant.nf4 import Nf4Stack
from nibble.policy.quant.nvfp4 import Nvfp4Stack


def stack_of_parts(form, parts, matrix):
    if form == "nf4":
        return Nf4Stack(*parts, matrix)
    if form == "int4":
        return Int4Stack(parts[0].view(torch.int32), parts[1])
    return {"nvfp4": Nvfp4Stack, "mxfp4": Mxfp4Stack}[form](*parts)
