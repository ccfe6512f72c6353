"""Dividing a model among ranks."""

import itertools
import math
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch
from megatron.core import parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import GlmMoeDsaConfig

from nibble.core.errors import InputError
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base
from nibble.policy.cuts import shape_of
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.lora.adapter import Adapter
from nibble.policy.model import attach_adapter, load_model
from nibble.policy.models.registry import FAMILIES
from nibble.policy.models.skeleton import anatomy_of, empty_model
from nibble.policy.names import PROJECTIONS, is_stack
from nibble.policy.quant.stacks import DenseStack
from nibble.policy.settings import TARGETS, AdapterSpec, LoraSettings
from nibble.trainer.model.language_model import LanguageModel
from nibble.trainer.parallel.layout import Layout, ModelGeometry
from nibble.trainer.parallel.process_group import join
from nibble.trainer.settings import TrainerSettings
from tests.support.builders import model_settings
from tests.support.models.stock_models import make_stock
from tests.support.training.ranks import on_ranks

FLAGSHIP = TrainerSettings(ranks=8, tp=4, ep=4, etp=2)


def geometry_of(config, form="nvfp4"):
    anatomy = anatomy_of(empty_model(config))
    return ModelGeometry(anatomy, {name: form for name in anatomy.shapes if is_stack(name) and form != "none"})


GLM_5_2 = GlmMoeDsaConfig(index_topk_freq=4, index_skip_topk_offset=3)


def glm_5_2():
    return geometry_of(GLM_5_2)


@pytest.mark.parametrize(
    ("kind", "form", "layout", "cause", "nearest"),
    [
        ("glm_moe_dsa", "nvfp4", Layout(2, etp=2), "cuts through the nvfp4 blocks of 16", Layout(2)),
        ("glm_moe_dsa", "nf4", Layout(6, ep=2, etp=3), "cuts through the nf4 blocks of 64", Layout(6, ep=2)),
        ("glm_moe_dsa", "none", Layout(4, ep=4), "does not divide the 6 experts", Layout(4, ep=2)),
        ("glm_moe_dsa", "none", Layout(1, tp=2), "trainer.ranks is 1, not a multiple of tp x pp", Layout(1)),
        ("glm_moe_dsa", "none", Layout(1, tp=2, ep=2), "not a multiple", Layout(2, tp=2, ep=2)),
        ("glm_moe_dsa", "none", Layout(4, pp=4), "only 3 layers can start a stage", Layout(4, pp=2)),
        ("qwen3_moe", "none", Layout(4, tp=4), "the 2 key heads", Layout(4, tp=2)),
        ("gemma4_text", "none", Layout(4, tp=4), "the 2 key heads", Layout(4, tp=2)),
        ("llama", "none", Layout(8, cp=8), "trainer.cp is 8, which does not divide the 4 heads", Layout(8, cp=4)),
        ("glm_moe_dsa", "none", Layout(3, cp=2), "not a multiple of tp x cp x pp = 2", Layout(2, cp=2)),
        ("llama", "none", Layout(2, ep=2), "no routed experts", Layout(2)),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest_that_works(kind, form, layout, cause, nearest):
    model = geometry_of(make_stock(kind).config, form)
    with pytest.raises(InputError, match=f"{cause}.*The nearest that works is {nearest}$"):
        model.check(layout)
    model.check(nearest)


def test_a_stage_starts_on_a_layer_that_computes_its_own_index():
    model = glm_5_2()
    for pp in (2, 3, 4, 8, 21):
        stages = model.stages(pp)
        assert len(stages) == pp and [layer for stage in stages for layer in stage] == list(range(78))
        assert {model.config.indexer_types[stage[0]] for stage in stages} == {"full"}
        assert max(map(len, stages)) < 78 / pp + 4


@pytest.mark.parametrize("quant", ["nvfp4", "nf4", "none"])
def test_a_rank_takes_only_its_own_part_from_the_files(tmp_path, quant, monkeypatch):
    make_stock("qwen3_moe", moe_intermediate_size=128).save_pretrained(tmp_path)
    base = Base(prepare_base(model_settings(tmp_path, quant=quant)))
    module = "model.layers.0.mlp.experts"
    everything, taken, read_parts = base.read_experts(module), [], base._tensors.read
    monkeypatch.setattr(base._tensors, "read", lambda *args: taken.append(read_parts(*args)) or taken[-1])
    share = ModelGeometry(base.anatomy, base.formats).share(Layout(6, ep=3, etp=2), rank=3)  # The second of each.
    gate, _, down = base.read_experts(module, share).stacks

    for own, expert in enumerate((2, 3)):
        assert gate.matrix(own).equal(everything.stacks[0].matrix(expert)[64:])
        assert down.matrix(own).equal(everything.stacks[2].matrix(expert)[:, 64:])
    read = sum(part.untyped_storage().nbytes() for parts in taken for part in parts.values())
    assert read == pytest.approx(sum(buffer.nbytes for buffer in everything.buffers()) / 6, rel=0.01)


class ShapesOnly:
    """Stands in for 445 GB of files, and notes what is asked of them."""

    def __init__(self, model):
        self.name, self.shapes, self.asked = "GLM-5.2", model.shapes, []
        self.source = SimpleNamespace(family=FAMILIES["glm_moe_dsa"], targets=TARGETS)
        self.config, self.anatomy, self.formats = GLM_5_2, model.anatomy, {}

    def read(self, name, cut):
        self.asked.append((name, tuple((part.start, part.stop) for part in cut)))
        return torch.empty(shape_of(cut), device="meta")

    def read_experts(self, module, share, dtype):
        names = {projection: f"{module}.{projection}.weight" for projection in PROJECTIONS}
        return RoutedExperts({key: DenseStack(self.read(name, share[name])) for key, name in names.items()})

    def dtype_of(self, name, usual):
        return usual


def build_every_rank(peers):
    model, meta = glm_5_2(), torch.device("meta")
    base, spec, factors = ShapesOnly(model), AdapterSpec(LoraSettings(experts="shared_outer")), []
    for rank in range(FLAGSHIP.ranks):
        if rank:
            parallel_state.destroy_model_parallel()
            torch.distributed.destroy_process_group()
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=FLAGSHIP.ranks)
        join(FLAGSHIP.layout, None, torch.device("cpu"))
        share = model.share(FLAGSHIP.layout, rank)
        with meta:
            adapter = Adapter(base, spec, torch.bfloat16, share)
        attach_adapter(stock := load_model(base, torch.bfloat16, lambda name: meta, share), adapter)
        built = LanguageModel(stock, model, FLAGSHIP)
        assert len(built.body.layers) == 78 and all(tensor.is_meta for tensor in built.parameters())
        assert {layer.layer.mlp.experts.routed.num_experts for layer in built.body.layers[3:]} == {64}
        factors += [(name, tuple((part.start, part.stop) for part in cut)) for name, cut in adapter.cuts.items()]
    return model.shapes, base.asked, adapter.shapes, factors


def copies_of_each(shapes, parts):
    """Checks that the distinct parts of each tensor tile it, and returns how many ranks hold each of them."""
    by_name = defaultdict(Counter)
    for name, box in parts:
        by_name[name][box] += 1
    assert by_name.keys() == shapes.keys()
    for name, boxes in by_name.items():
        assert all(
            0 <= start < stop <= size for box in boxes for (start, stop), size in zip(box, shapes[name], strict=True)
        )
        assert sum(math.prod(stop - start for start, stop in box) for box in boxes) == math.prod(shapes[name])
        for first, second in itertools.combinations(boxes, 2):
            assert any(a[1] <= b[0] or b[1] <= a[0] for a, b in zip(first, second, strict=True)), name
    return {name: set(boxes.values()) for name, boxes in by_name.items()}


@pytest.mark.slow
def test_all_78_layers_build_for_each_of_the_flagships_ranks_and_their_slices_tile_every_tensor():
    ((shapes, asked, factor_shapes, factors),) = on_ranks(1, build_every_rank)
    assert sum(map(math.prod, shapes.values())) == 743_377_000_704 + 75 * 256  # And the routers' biases.
    for name, copies in copies_of_each(shapes, asked).items():
        is_whole = any(part in name for part in ("norm", "indexer", "mlp.gate.", "q_a_proj", "kv_a_proj"))
        assert copies == {1 if ".experts." in name else 8 if is_whole else 2}, name
    held = copies_of_each(factor_shapes, factors)
    layer = "model.layers.77.mlp.experts"
    assert (held[f"{layer}.gate_proj.lora_A.weight"], held[f"{layer}.gate_proj.lora_B.weight"]) == ({8}, {1})
