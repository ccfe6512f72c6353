"""The same for the delta nets' kernels."""

from sgl_kernel import __getattr__ as __getattr__
