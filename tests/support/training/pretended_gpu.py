"""A GPU for a machine that has none, so that the code's CUDA branch can run.

Its tensors say that they are on `cuda:0`, but lie in the host's memory, and the CPU's kernels compute them. It refuses
what a GPU or NCCL would refuse for being on the wrong device, and counts the host's waits and NCCL's communicators.
It knows nothing of real kernels, streams or GPU memory. It rests on private parts of torch.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from nibble.policy.kernels.gpu import triton_attention, triton_grouped
from tests.support.models.stacks import stack_of_parts

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
aten = torch.ops.aten

_COPIES = {aten._to_copy, aten.copy_}
_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READ_VALUES = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2}
_HAVE_NO_CPU_KERNEL = {aten._fused_rms_norm, aten._fused_rms_norm_backward}
_SOURCES = tuple(f"{os.sep}{name}{os.sep}" for name in ("megatron", "policy", "rollout", "trainer", "transformers"))
_NO_BYTES = torch.zeros(1).untyped_storage()  # A CUDA storage must point somewhere, even if it is empty.


def compile_hooks(folder):
    """The library that `pretend_gpu` needs."""
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    assert compiler, "the pretended GPU needs a C++ compiler: install g++, or name another in CXX"
    root, library = Path(torch.__file__).parent, folder / "hooks.so"
    source = Path(__file__).with_suffix(".cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([compiler, source, *flags, "-o", library], check=True)
    return library


def pretend_gpu(library):
    """For the rest of this process's life, in every thread that starts from now on."""
    gpu = PretendedGpu()
    ctypes.CDLL(library).answer_for_the_driver()
    torch._C._ensureCUDADeviceGuardSet()
    _replace_cuda(gpu)
    _replace_nccl(gpu)
    triton_grouped.grouped_product = _Launch(_grouped_product)
    for name, stand_in in {"attend": _attend, "attend_backward": _attend, "index_scores": _index_scores}.items():
        setattr(triton_attention, name, _Launch(stand_in))

    def enter():
        torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor then copies to the device through the dispatcher.
        torch.autograd.set_multithreading_enabled(False)
        gpu.__enter__()

    run = threading.Thread.run
    threading.Thread.run = lambda thread: (enter(), run(thread))
    enter()
    return gpu


class PretendedGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()
        """How often the host has waited for the GPU, by the line of source that made it."""
        self.groups = {}
        """Each NCCL group's description, by its name."""
        self.communicators, self.used = set(), set()
        """The names of the groups that have a communicator, and of those that have communicated."""

    def wait(self):
        frame = sys._getframe()
        while frame.f_back and not any(part in frame.f_code.co_filename for part in _SOURCES):
            frame = frame.f_back
        self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            with self:  # Otherwise autograd would have taken it apart.
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op is aten.resize_.default and args[0].is_cuda:  # Its storage cannot grow, as it does not own the memory.
            args[0].data = _on_gpu(_on_host(args[0]).clone().resize_(args[1]))
            return args[0]
        if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket is aten._unsafe_view:
            return op(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        reads_gpu = any(tensor.is_cuda for tensor in tensors)
        makes_gpu = kwargs["device"].type == "cuda" if kwargs.get("device") else reads_gpu
        if op.namespace == "c10d":
            self._check_collective(op, args, tensors)
        elif not (reads_gpu or makes_gpu):
            return op(*args, **kwargs)
        elif reads_gpu and op.overloadpacket not in _COPIES:
            _check_devices(op, args, tensors)
        if _makes_host_wait(op, args, kwargs, makes_gpu):
            self.wait()
        return _run_on_host(op, args, kwargs, tensors, makes_gpu)

    def _check_collective(self, op, args, tensors):
        name = next(dist.ProcessGroup.unbox(arg) for arg in args if isinstance(arg, torch.ScriptObject)).group_name
        self.communicators.add(name)
        self.used.add(name)
        if op.overloadpacket is not torch.ops.c10d.barrier and not all(
            t.is_cuda and t.is_contiguous() for t in tensors
        ):
            raise RuntimeError(f"NCCL takes only contiguous tensors on the GPU, but {op} was given another")


def _check_devices(op, args, tensors):
    """An operator on the GPU may read a single number from the host, and indexing may read its indices there."""
    indices = args[1] if op.overloadpacket in _TAKE_HOST_INDICES and args[0].is_cuda else ()
    for tensor in tensors:
        is_number = tensor.ndim == 0 and not (op._schema.is_mutable and tensor is args[0])
        if tensor.is_cpu and not is_number and not any(tensor is index for index in indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got cuda:0 and cpu")


def _makes_host_wait(op, args, kwargs, makes_gpu):
    kind = op.overloadpacket
    if kind is aten._to_copy:
        return args[0].is_cuda != makes_gpu and not kwargs.get("non_blocking")
    if kind is aten.copy_:
        return args[0].is_cuda != args[1].is_cuda and not any(args[2:])
    if kind in _TAKE_HOST_INDICES:
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    return kind in _READ_VALUES or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None)


def _run_on_host(op, args, kwargs, tensors, makes_gpu):
    on_host = {id(tensor): _on_host(tensor) for tensor in tensors}
    given = {id(on_host[id(tensor)]): tensor for tensor in tensors}
    if kwargs.get("device"):
        kwargs = kwargs | {"device": CPU}
    args, kwargs = tree_map_only(Tensor, lambda tensor: on_host[id(tensor)], (args, kwargs))
    kernel = torch._decomp.decomposition_table[op] if op.overloadpacket in _HAVE_NO_CPU_KERNEL else op

    def placed(result):
        if id(result) not in given:
            return _on_gpu(result) if makes_gpu else result
        assert result.shape == given[id(result)].shape, f"{op} resized a tensor, which the pretended GPU cannot follow"
        return given[id(result)]

    return tree_map_only(Tensor, placed, kernel(*args, **kwargs))


def _on_gpu(tensor):
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr() or _NO_BYTES.data_ptr(), GPU, memory.nbytes()
    )
    storage.memory = memory
    form = dict(dtype=tensor.dtype, size=tensor.shape, stride=tensor.stride(), storage_offset=tensor.storage_offset())
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(form, storage)


def _on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    memory, empty = tensor.untyped_storage().memory, torch.empty(0, dtype=tensor.dtype, device=CPU)
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _replace_cuda(gpu):
    def answer(value):
        return lambda *args, **kwargs: value

    class Stream:
        """It is its own event."""

        __init__ = wait_stream = answer(None)

        def record_event(self):
            return self

        def synchronize(self):
            gpu.wait()

    vars(torch.cuda).update(
        _lazy_init=answer(None),
        empty_cache=answer(None),
        is_available=answer(True),
        is_bf16_supported=answer(True),
        is_current_stream_capturing=answer(False),
        current_device=answer(0),
        get_device_capability=answer((9, 0)),
        get_device_properties=answer(SimpleNamespace(shared_memory_per_block_optin=227 * 1024)),
        get_rng_state=answer(torch.zeros(16, dtype=torch.uint8)),
        device_of=answer(contextlib.nullcontext()),
        stream=answer(contextlib.nullcontext()),
        synchronize=lambda device=None: gpu.wait(),
        Stream=Stream,
        current_stream=Stream,
    )
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    Tensor.record_stream = answer(None)
    torch.accelerator.device_count = answer(1)

    # It reads the tensors in its data one by one, and not through the dispatcher. Nor can it pin.
    make = torch.tensor

    def tensor(data, pin_memory=False, **options):
        return make(tree_map_only(Tensor, Tensor.item, data) if isinstance(data, list) else data, **options)

    torch.tensor = tensor

    def attention(q, k, v, attn_mask=None, **options):
        """torch asks the driver which of its kernels can run."""
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill_(~attn_mask, -torch.inf)
        return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, **options)[0]

    torch.nn.functional.scaled_dot_product_attention = attention


def _replace_nccl(gpu):
    def make_group(group, options):
        gpu.groups[group.group_id] = group.group_desc
        if not (options and options.lazy_init):
            gpu.communicators.add(group.group_id)
        return dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size, timeout=group.timeout)

    def all_gather(outputs, tensor, group=None):
        """NCCL's takes parts of different sizes, and gloo's does not."""
        outputs[dist.get_rank(group)].copy_(tensor)
        for rank, output in enumerate(outputs):
            dist.broadcast(output, group=group, group_src=rank)

    dist.Backend.register_backend("nccl", make_group, extended_api=True, devices=["cuda", "cpu"])
    dist.all_gather = all_gather
    dist.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"  # As for a group with no CPU side.


class _Launch:
    """Stands in for the launch of one of our Triton kernels. Other tests run the kernels themselves."""

    def __init__(self, compute):
        self._compute = compute

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, *tensors, **arguments):
        given = [leaf for leaf in tree_leaves((tensors, arguments)) if torch.is_tensor(leaf)]
        assert all(tensor.is_cuda and tensor.is_contiguous() for tensor in given)
        with _disable_current_modes():
            tensors, arguments = tree_map_only(Tensor, _on_host, (tensors, arguments))
            self._compute(*tensors, **arguments)


def _grouped_product(rows, result, codes, scales, constants, spans, N_OUT, N_IN, FORM, TRANSPOSE, **tiling):
    stack = stack_of_parts(FORM, [codes, scales, *([constants] if FORM == "nvfp4" else [])], (N_OUT, N_IN))
    for _, expert, start, stop in spans.tolist():
        weights = stack.matrix(expert)
        result[start:stop] = rows[start:stop].float() @ (weights.T if TRANSPOSE else weights)


def _index_scores(queries, weights, keys, scores, rows, seen, end, tie_break, **tiling):
    dots, places = torch.einsum("sqhd,skd->sqhk", queries[rows].float(), keys[:, :end].float()), torch.arange(end)
    scores[:] = torch.einsum("sqhk,sqh->sqk", dots.relu(), weights[rows]) + places * tie_break
    scores.masked_fill_(places >= seen[..., None], -torch.inf)


def _attend(queries, keys, output, log_sums, *grads, rows, columns, seen, chosen, first, scale, VALUE_DIM, **tiling):
    """Forward, or with `grads` backward."""
    visible, is_real = torch.arange(columns.shape[1]) < seen[..., None], seen > 0
    if first < rows.shape[1]:
        visible[:, first:] &= torch.zeros_like(visible[:, first:]).scatter_(2, chosen.long(), True)
    q, k, real = queries[rows].float(), keys[columns].float(), rows[is_real]
    weights = torch.einsum("sqhd,skd->sqhk", q * scale, k).masked_fill(~visible[:, :, None], -1e30).softmax(-1)
    if not grads:
        output[real] = torch.einsum("sqhk,skd->sqhd", weights, k[..., :VALUE_DIM])[is_real].flatten(1).to(output)
        return
    above = grads[0][rows].float().unflatten(2, (-1, VALUE_DIM)) * is_real[..., None, None]
    above = torch.nn.functional.pad(above, (0, k.shape[2] - VALUE_DIM))
    slopes = weights * torch.einsum("sqhd,skd->sqhk", above, k)
    slopes = (slopes - weights * slopes.sum(-1, keepdim=True)) * scale
    grads[1][real] = torch.einsum("sqhk,skd->sqhd", slopes, k)[is_real].to(queries)
    by_key = torch.einsum("sqhk,sqhd->skd", slopes, q) + torch.einsum("sqhk,sqhd->skd", weights, above)
    grads[2].index_add_(0, columns.flatten(), by_key.flatten(0, 1))
