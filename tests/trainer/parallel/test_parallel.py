"""Every parallel layout, on real ranks, against one rank."""

import itertools

import pytest
import torch

from nibble.core.errors import CheckFailed
from nibble.core.messages import Sample
from nibble.policy.lora.files import read_adapter
from nibble.policy.settings import TARGETS
from nibble.rl.loop import dapo_update, sft_update
from nibble.trainer.parallel import replicas
from nibble.trainer.settings import DapoUpdateSettings, StageSettings
from tests.support.builders import (
    gathered,
    leave_gradient,
    make_trainer,
    model_settings,
    same_bits,
    state_of,
    whole,
)
from tests.support.models import foreign
from tests.support.models.oracle import random_ids, stored_in
from tests.support.models.stock_models import make_stock, with_peft
from tests.support.training.forced_routes import played, random_routes
from tests.support.training.ranks import on_ranks

pytestmark = pytest.mark.slow

LAYOUTS = {
    "dp2": dict(ranks=2),
    "tp2": dict(ranks=2, tp=2),
    "pp2": dict(ranks=2, pp=2),
    "ep2": dict(ranks=2, ep=2),
    "etp2": dict(ranks=2, etp=2),
    "tp2-ep2-etp2": dict(ranks=4, tp=2, ep=2, etp=2),
    "pp2-cp2-ep2": dict(ranks=4, pp=2, cp=2, ep=2),
    "pp2-tp2": dict(ranks=4, pp=2, tp=2),
    "cp2": dict(ranks=2, cp=2),
    "cp4-ep2": dict(ranks=4, cp=4, ep=2),
    "cp2-tp2": dict(ranks=4, cp=2, tp=2),
    "dp2-cp2-etp2": dict(ranks=4, cp=2, etp=2),
}
UNEVEN = [whole(random_ids(length, seed)) for seed, length in enumerate([44, 3, 30, 12, 25, 38])]
UNEVEN += [whole(random_ids(17, 6) + random_ids(length, length)) for length in (2, 3)]  # They share a prefix.
ONE_TOKEN = [whole((4, 9))]  # Most experts get nothing, and so do whole ranks.
PLAYED = [Sample(s.ids, s.targets[1:], (-4.0,) * len(s.targets[1:]), (-1.0) ** i) for i, s in enumerate(UNEVEN)]
REPLAYED = [played(s.ids, random_routes(len(s.targets), 3, 2, seed)) for seed, s in enumerate(UNEVEN + ONE_TOKEN)]
DAPO = DapoUpdateSettings(lr=1e-3, minibatches=2, entropy=0.1)
WIDE = {"moe_intermediate_size": 128, "vocab_size": 97}


def stock_glm():
    return make_stock("glm_moe_dsa", **WIDE, num_hidden_layers=4, indexer_types=["full", "shared", "shared", "full"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    foreign.save_quantized(stock_glm(), folder, foreign.modelopt)
    return folder


def outcomes(peers, settings, layout, recompute=False):
    """For each batch, the loss, the gradient's norm and the gradient."""
    trainer = make_trainer(settings, token_budget=48, recompute=recompute, peers=peers, **layout)
    trainer.load_canary(TARGETS)
    found = []
    for batch in (UNEVEN, ONE_TOKEN):
        loss = leave_gradient(trainer, batch)
        found.append((loss, gathered(trainer, "gradient"), trainer.optimizer.step(0.0)))
    return found


def worst_gap(found, expected):
    gaps = []
    for (loss, gradient, norm), (expected_loss, expected_gradient, expected_norm) in zip(found, expected, strict=True):
        assert gradient.keys() == expected_gradient.keys()
        for name, tensor in expected_gradient.items():
            if tensor.norm() > 1e-6 * expected_norm:
                gaps.append((gradient[name] - tensor).norm() / tensor.norm())
            else:  # One token's attention has no choice to make, so its queries' gradients are zero but for rounding.
                gaps.append(gradient[name].norm() > 2e-6 * expected_norm)
        gaps += [abs(loss / expected_loss - 1), abs(norm / expected_norm - 1)]
    return float(torch.tensor(list(map(float, gaps))).max())


def each_outcome(peers, cases):
    return [outcomes(peers, *case) for case in cases]


def replayed_outcomes(peers, settings, layout, recompute=False):
    """As `outcomes`, for DAPO steps that replay routes, and each step's disagreement."""
    trainer = make_trainer(settings, token_budget=48, recompute=recompute, peers=peers, **layout)
    trainer.load_canary(TARGETS)
    dapo = DapoUpdateSettings(lr=0.0, minibatches=1, max_grad_norm=1e9)
    trainer.start_stage(dapo)
    found, disagreements = [], []
    for batch in (REPLAYED + REPLAYED[:2], REPLAYED[-1:]):
        report = dapo_update(trainer, batch, dapo, 1.0, step=1)
        found.append((report["train/loss"], gathered(trainer, "gradient"), report["train/grad_norm"]))
        disagreements.append(report.get("train/routing_disagreement"))
    return found, disagreements


def each_outcome_and_a_replay(peers, cases):
    return each_outcome(peers, cases), replayed_outcomes(peers, *cases[-1])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_gives_one_ranks_loss_norm_and_gradient(base, layout):
    kinds = [model_settings(base, dtype="fp32", lora={"rank": 4, "experts": e}) for e in ("per_expert", "shared_outer")]
    expected = {settings: outcomes(None, settings, {}) for settings in kinds}
    idle = [name for name, g in expected[kinds[0]][1][1].items() if g.ndim == 3 and not (g[:3].any() and g[3:].any())]
    assert idle, "in some layer, an expert-parallel rank should get no token"

    cases = list(itertools.product(kinds, [layout], [False, True]))
    results, replays = zip(*on_ranks(layout["ranks"], each_outcome_and_a_replay, cases), strict=True)
    for (settings, _, _), found in zip(cases, results[0], strict=True):
        assert worst_gap(found, expected[settings]) < 1e-5
    for others in results[1:]:
        assert [(loss, {}, norm) for loss, _, norm in results[0][0]] == others[0]

    replayed, disagreements = replayed_outcomes(None, kinds[-1], {})
    assert worst_gap(replays[0][0], replayed) < 1e-4
    assert all(found == disagreements for _, found in replays) and 0 < disagreements[0] < 1


def test_other_architectures_formats_and_adapters_are_cut_rightly_too(tmp_path):
    four, pipelined = LAYOUTS["tp2-ep2-etp2"], LAYOUTS["pp2-tp2"]
    cases = []
    for index, (model, keys, layouts) in enumerate(
        [
            (make_stock("qwen3_moe", **WIDE, attention_bias=True), {"quant": "nf4"}, [four, pipelined]),
            (make_stock("granitemoe", vocab_size=97), {"quant": "none"}, [four, pipelined]),
            (make_stock("llama", mlp_bias=True, tie_word_embeddings=True), {}, [pipelined]),
            (stock_glm(), {"lora": {"targets": ["mlp"]}}, [pipelined]),  # The last stage has nothing to train.
            (make_stock("glm_moe_dsa", first_k_dense_replace=2), {"lora": {"targets": ["experts"]}}, [pipelined]),
        ]
    ):
        model.save_pretrained(tmp_path / str(index))
        cases += [
            (model_settings(tmp_path / str(index), dtype="fp32", **keys), layout, index % 2 == 0) for layout in layouts
        ]
    for tool in (foreign.compressed_tensors, foreign.fp8):
        foreign.save_quantized(stock_glm(), tmp_path / tool.__name__, tool, foreign.EVERYTHING)
        cases.append(
            (
                model_settings(tmp_path / tool.__name__, dtype="fp32", quant="none" if tool is foreign.fp8 else "auto"),
                four,
                False,
            )
        )
    expected = [outcomes(None, settings, {}) for settings, _, _ in cases]
    for case, found, one_rank in zip(cases, on_ranks(4, each_outcome, cases)[0], expected, strict=True):
        assert worst_gap(found, one_rank) < 1e-4, case


def save_after_a_step_at_rate_zero(peers, settings, folder):
    trainer = make_trainer(settings, peers=peers, ranks=4, ep=2, etp=2)
    sft_update(trainer, UNEVEN, lr=0.0)
    trainer.save(folder)
    held = {name: tuple(factor.shape) for name, factor in trainer.adapter.parameters().items()}
    return held, trainer.describe_adapter("warm"), trainer.score([UNEVEN[0].ids])[0]


def test_an_adapter_whose_experts_all_differ_comes_back_out_identical(base, tmp_path):
    with_peft(stock_glm()).save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    settings = model_settings(base, tmp_path / "peft")
    held, version, scores = on_ranks(4, save_after_a_step_at_rate_zero, settings, tmp_path)[0]
    given = {name: tensor.bfloat16() for name, tensor in read_adapter(tmp_path / "peft").items()}
    assert len(given["model.layers.1.mlp.experts.up_proj.lora_B.weight"].unique(dim=0)) == 6
    assert same_bits(stored_in(tmp_path / "adapter"), given)
    assert held["model.layers.1.mlp.experts.up_proj.lora_B.weight"] == (3, 64, 4)
    alone = make_trainer(settings)
    assert version.checksum == alone.describe_adapter("warm").checksum
    assert scores and scores == pytest.approx(alone.score([UNEVEN[0].ids])[0], abs=1e-4)


def train_on(peers, settings, layout, folder, resume):
    trainer = make_trainer(settings, token_budget=48, peers=peers, **layout)
    if resume:
        trainer.restore(folder, StageSettings())
    else:
        for _ in range(3):
            sft_update(trainer, UNEVEN, lr=1e-3)
        trainer.save(folder)
    restored = state_of(trainer)
    reports = [sft_update(trainer, UNEVEN[:4], lr=1e-3), dapo_update(trainer, PLAYED, DAPO, 0.8, step=1)]
    return restored, reports, gathered(trainer, "master")


@pytest.mark.parametrize(("dtype", "experts"), [("fp32", "per_expert"), ("auto", "shared_outer")])
def test_a_run_saved_on_four_ranks_goes_on_alike_on_one_or_two(base, tmp_path, dtype, experts):
    settings = model_settings(base, dtype=dtype, lora={"rank": 4, "experts": experts})
    saved, reports, masters = on_ranks(4, train_on, settings, LAYOUTS["tp2-ep2-etp2"], tmp_path, False)[0]
    resumed = [on_ranks(2, train_on, settings, LAYOUTS[name], tmp_path, True)[0] for name in ("pp2", "ep2")]
    for restored, found_reports, found_masters in [*resumed, train_on(None, settings, {}, tmp_path, True)]:
        assert same_bits(restored, saved)
        for found, expected in zip(found_reports, reports, strict=True):
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)
        for name, master in masters.items():
            assert (found_masters[name] - master).norm() < 1e-4 * master.norm(), name


def poisoned_step(peers, settings):
    trainer = make_trainer(settings, peers=peers, ranks=2, pp=2)
    leave_gradient(trainer, UNEVEN)
    if peers.rank == 1:
        next(iter(trainer.adapter.parameters().values())).main_grad[0] = torch.nan
    with pytest.raises(CheckFailed, match=r"gradient of model\.layers\.3\..* is not finite"):
        trainer.optimizer.step(1.0)


def test_a_nan_on_one_rank_stops_them_all(base):
    on_ranks(2, poisoned_step, model_settings(base))


def without_the_expert_tensor_sum(peers, *case):
    replicas.sum_over_expert_tensor_ranks = lambda factors: None
    return outcomes(peers, *case)


def test_factors_that_expert_tensor_ranks_share_need_their_gradients_summed(base):
    settings = model_settings(base, dtype="fp32")
    found = on_ranks(2, without_the_expert_tensor_sum, settings, LAYOUTS["etp2"])[0]
    assert worst_gap(found, outcomes(None, settings, {})) > 0.3
