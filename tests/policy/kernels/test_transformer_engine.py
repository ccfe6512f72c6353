"""Our use of Transformer Engine: against its published source, against a stand-in, and on Blackwell."""

import ast
import enum
import importlib
import inspect
import shutil
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from nibble.core.errors import CheckFailed, InputError
from nibble.policy import matmul
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base
from nibble.policy.layers.kernel_check import check_product, random_stack
from nibble.policy.quant import nvfp4
from nibble.policy.quant.stacks import PORTABLE, Matmul
from nibble.policy.settings import ModelSettings
from tests.support.models.oracle import decode_nvfp4
from tests.support.paths import ROOT

OURS = (ROOT / "policy/kernels/gpu/te_fp4.py").read_text()
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The pure-Python wheel of the version that our extra names, unpacked into a folder that nothing imports from."""
    (extra,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "transformer-engine"
    ]
    folder, local_uv = tmp_path_factory.mktemp("published"), ROOT / ".tools/bin/uv"
    uv = local_uv if local_uv.exists() else shutil.which("uv")
    assert uv, "uv is missing: run `make setup`"
    options = "--no-deps", "--only-binary", ":all:", "--python", sys.executable, "--target", folder
    subprocess.run([uv, "pip", "install", *options, "transformer-engine" + extra.partition("]")[2]], check=True)
    return folder


def defined(folder, module, *names):
    """A definition in the published source: a module's function or class, or a member of that class."""
    node = ast.parse((folder / f"{module.replace('.', '/')}.py").read_text())
    for name in names:
        node = {child.name: child for child in node.body if hasattr(child, "name")}[name]
    return node


def parameters_of(function, is_method):
    """Without `*args` and `**kwargs`, which would accept anything."""
    args, kind = function.args, inspect.Parameter
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    listed = [(arg, default, kind.POSITIONAL_OR_KEYWORD) for arg, default in zip(args.args, defaults, strict=True)]
    listed += [
        (arg, default, kind.KEYWORD_ONLY) for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)
    ]
    return [kind(arg.arg, how, default=default or kind.empty) for arg, default, how in listed[is_method:]]


def check_against(folder, source):
    """Raises unless each import, call, keyword, member and metadata key of `source` exists. Returns what is called."""
    nodes = list(ast.walk(ast.parse(source)))
    assert not [node for node in nodes if isinstance(node, ast.Import) and "transformer_engine" in ast.unparse(node)]
    imported = {
        alias.name: (node.module, defined(folder, node.module, alias.name))
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("transformer_engine")
        for alias in node.names
    }

    def method(module, *names):
        return parameters_of(defined(folder, module, *names), is_method=True)

    generic = "transformer_engine.pytorch.quantized_tensor"
    metadata = "transformer_engine.pytorch.tensor.storage.nvfp4_tensor_storage", "NVFP4TensorStorage", "get_metadata"
    # NVFP4Tensor hands the keywords that it does not know to QuantizedTensor.
    inherited = [one.replace(kind=one.KEYWORD_ONLY) for one in method(generic, "QuantizedTensor", "__new__")]
    signatures = {
        "general_grouped_gemm": parameters_of(imported["general_grouped_gemm"][1], is_method=False),
        "NVFP4Quantizer": method(imported["NVFP4Quantizer"][0], "NVFP4Quantizer", "__init__"),
        "NVFP4Tensor": method(imported["NVFP4Tensor"][0], "NVFP4Tensor", "__new__") + inherited,
        "quantize": method(generic, "Quantizer", "quantize"),
        "get_metadata": method(*metadata),
    }
    keys = {key.value for key in defined(folder, *metadata).body[-1].value.keys}
    members = {line.targets[0].id for line in imported["DType"][1].body if isinstance(line, ast.Assign)}
    known = {"DType": members, "quantizer": {"quantize"}}
    called = set()
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in signatures.keys() | imported:
                inspect.Signature(signatures[name]).bind(*node.args, **{word.arg: None for word in node.keywords})
                called.add(name)
            case ast.Attribute(value=ast.Name(id=name)) if name in known.keys() | imported:
                assert node.attr in known[name]
            case ast.Subscript(value=ast.Name(id="rounded")):
                assert node.slice.value in keys
    return called


@pytest.mark.slow
def test_every_call_fits_the_published_signatures(published):
    called = check_against(published, OURS)
    assert called == {"general_grouped_gemm", "NVFP4Quantizer", "NVFP4Tensor", "quantize", "get_metadata"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("import DType", "import DType, Missing"),
        ("m_splits=", "splits="),
        ("amax_columnwise=None,", ""),
        ("shape=(", "size=("),
        ("columnwise=False", "columns=False"),
        ("kFloat4E2M1", "kFloat4"),
        ('["amax_rowwise"]', '["amax"]'),
        (".quantize(padded)", ".quantize(padded, None)"),
    ],
)
def test_a_call_that_does_not_fit_is_noticed(published, right, wrong):
    assert right in OURS
    with pytest.raises((AssertionError, KeyError, TypeError)):
        check_against(published, OURS.replace(right, wrong))


def test_only_one_file_imports_it():
    importers = [path.name for path in (ROOT / "policy").rglob("*.py") if "from transformer_engine" in path.read_text()]
    assert importers == ["te_fp4.py"]


class StandIn:
    """What Transformer Engine's source says that it does and demands, in plain torch."""

    DType = enum.Enum("DType", ["kFloat4E2M1"])
    NVFP4Tensor = SimpleNamespace

    def __init__(self):
        self.weights = []

    def NVFP4Quantizer(self, rowwise, columnwise):
        assert rowwise and not columnwise
        return self

    def quantize(self, rows):
        amax = rows.abs().max().float()[None]
        codes, scales = nvfp4.encode(rows, amax / 2688)
        scales = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
        return SimpleNamespace(
            get_metadata=lambda: {"rowwise_data": codes, "rowwise_scale_inv": scales, "amax_rowwise": amax}
        )

    def decode(self, tensor):
        (height, width), scales = tensor.shape, tensor.rowwise_scale_inv
        assert scales.shape == (height + -height % 128, (width + -width % 64) // 16) and scales.is_contiguous()
        assert tensor.columnwise_data is None and tensor.amax_rowwise.shape == (1,)
        scales = scales[:height, : width // 16].view(torch.float8_e4m3fn)
        return decode_nvfp4(tensor.rowwise_data, scales, tensor.amax_rowwise[0] / 2688)

    def general_grouped_gemm(self, A, B, out, m_splits, layout, single_output, **unused):
        assert layout == "TN" and single_output and m_splits == [rows.shape[0] for rows in B]
        assert all(size and size % 128 == 0 for size in m_splits)
        self.weights = A
        out[0].copy_(torch.cat([self.decode(b) @ self.decode(a).T for a, b in zip(A, B, strict=True)]))


@pytest.fixture
def stand_in(monkeypatch):
    """With the portable path for the backward pass, which would need a GPU."""
    fake = StandIn()
    for module in ("constants", "cpp_extensions.gemm", "tensor.nvfp4_tensor"):
        monkeypatch.setitem(sys.modules, f"transformer_engine.pytorch.{module}", fake)
    spec = importlib.util.find_spec("nibble.policy.kernels.gpu.te_fp4")
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    monkeypatch.setattr(matmul, "_with_triton", PORTABLE.product)
    return fake


@pytest.mark.parametrize("shape", [(32, 96), (128, 64)])
def test_padding_and_wrapping_give_the_product_of_the_rounded_rows(stand_in, shape):
    check_product(matmul.TRANSFORMER_ENGINE, "nvfp4", shape, torch.bfloat16, CPU)


def test_the_check_tells_rounded_rows_from_whole_ones():
    with pytest.raises(CheckFailed, match="product"):
        check_product(Matmul("whole", PORTABLE.product, rounds_rows=True), "nvfp4", (32, 96), torch.bfloat16, CPU)


def test_the_check_allows_for_ties_being_broken_either_way(stand_in, monkeypatch):
    """Transformer Engine multiplies by reciprocals where we divide, which moves a number by its last bit."""
    quantize, encode = stand_in.quantize, nvfp4.encode

    def nudged(rows):
        with monkeypatch.context() as patch:
            patch.setattr(nvfp4, "encode", lambda rows, scale: encode(rows.float() * (1 + 3e-7), scale))
            return quantize(rows)

    stand_in.quantize = nudged
    for width in (32, 64, 96, 128):
        check_product(matmul.TRANSFORMER_ENGINE, "nvfp4", (32, width), torch.bfloat16, CPU)


def test_the_stored_bytes_are_wrapped_where_they_lie(stand_in):
    stack = random_stack("nvfp4", 3, (128, 64), torch.Generator())
    stack.matmul = matmul.TRANSFORMER_ENGINE
    assert stack(torch.zeros(0, 64, dtype=torch.bfloat16), [0, 0, 0]).shape == (0, 128)
    stack(torch.ones(3, 64, dtype=torch.bfloat16), [1, 0, 2])
    assert [(one.rowwise_data.data_ptr(), one.rowwise_scale_inv.data_ptr()) for one in stand_in.weights] == [
        (stack.codes[expert].data_ptr(), stack.scales[expert].data_ptr()) for expert in (0, 2)
    ]


def test_a_slice_that_cublas_cannot_take_is_refused():
    stack = random_stack("nvfp4", 1, (64, 16), torch.Generator())
    stack.matmul = matmul._checking(matmul.TRANSFORMER_ENGINE)
    with pytest.raises(InputError, match=r"multiples of 32.*trainer\.etp"):
        stack(torch.ones(1, 16, dtype=torch.bfloat16), [1])


@pytest.mark.gpu
def test_it_passes_the_start_up_check_on_blackwell():
    if torch.cuda.get_device_capability()[0] < 10:
        pytest.skip("Transformer Engine's FP4 matmul needs a Blackwell GPU")
    pytest.importorskip("transformer_engine.pytorch", reason="install the transformer-engine extra")
    base = Base(prepare_base(ModelSettings(base="tiny-glm")))
    assert matmul.checked_matmul("transformer_engine", base, torch.bfloat16, "cuda").name == "transformer_engine"
    for shape in [(2048, 6144), (6144, 2048)]:
        check_product(matmul.TRANSFORMER_ENGINE, "nvfp4", shape, torch.bfloat16, torch.device("cuda"))
