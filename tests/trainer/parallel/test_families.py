"""Every family on one rank and on four, packed and with shared prefixes, against stock transformers and PEFT."""

import pytest
import torch

from nibble.policy.lora.files import read_adapter
from nibble.policy.models.registry import FAMILIES
from tests.support.builders import gathered, leave_gradient, make_trainer, whole
from tests.support.models.oracle import random_ids
from tests.support.models.stock_models import KINDS, SMALL_GEMMA_4, make_stock, with_peft
from tests.support.training.forced_routes import forward_with, played, random_routes
from tests.support.training.ranks import on_ranks
from tests.trainer.test_architectures import stored

pytestmark = pytest.mark.slow

TRUNK, BRANCH = random_ids(19, 0), random_ids(17, 1)
SEQUENCES = [TRUNK + BRANCH + random_ids(length, length) for length in (3, 8)]
SEQUENCES += [TRUNK + random_ids(6, 2), TRUNK, random_ids(27, 4), random_ids(2, 5)]
TOKEN_BUDGET = 130
# So that no two sizes are equal.
CHANGES = {"llama": {"head_dim": 28}, "qwen3_moe": {"head_dim": 28}, "glm_moe_dsa": {"v_head_dim": 20}}
MODELS = {kind: (kind, CHANGES.get(kind, {})) for kind in KINDS} | {"gemma-4-small": ("gemma4_text", SMALL_GEMMA_4)}


def expected_of(peft, folder, routes=None):
    """The log-probabilities, and the gradient of their mean's negative."""
    if routes:
        logprobs = [forward_with(peft, ids, forced)[0] for ids, forced in zip(SEQUENCES, routes, strict=True)]
    else:
        logits = [peft(torch.tensor([ids[:-1]]), use_cache=False).logits[0] for ids in SEQUENCES]
        logprobs = [x.log_softmax(-1)[range(len(x)), ids[1:]] for x, ids in zip(logits, SEQUENCES, strict=True)]
    factors = {name: factor for name, factor in peft.named_parameters() if factor.requires_grad}
    gradients = torch.autograd.grad(-torch.cat(logprobs).mean(), list(factors.values()))
    peft.save_pretrained(folder, state_dict=dict(zip(factors, gradients, strict=True)), save_embedding_layers=False)
    return torch.cat(logprobs).detach(), read_adapter(folder, FAMILIES[peft.config.model_type])


def outcomes(peers, cases):
    found = []
    for settings, samples, layout in cases:
        trainer = make_trainer(settings, TOKEN_BUDGET, recompute=True, peers=peers, **layout)
        trainer.check_packing()
        logprobs = trainer.logprobs(samples)
        leave_gradient(trainer, samples)
        found.append((logprobs, gathered(trainer, "gradient")))
    return found


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """By model, a list of the layout, what the trainer gave, and what PEFT gave. The ranks are started only once."""
    cases, items = [], (item for item in request.session.items if item.module is request.module)
    for name in (item.callspec.params["name"] for item in items):
        kind, changes = MODELS[name]
        stock, folder = make_stock(kind, **changes), tmp_path_factory.mktemp(name)
        peft = with_peft(stock)
        settings, samples = stored(folder, stock, peft), list(map(whole, SEQUENCES))
        expected = expected_of(peft, folder / "gradient")
        four = dict(ranks=4, tp=2, pp=1 if changes is SMALL_GEMMA_4 else 2)
        cases.append((name, (settings, samples, {}), expected))
        if routers := [module for module in stock.modules() if type(module).__name__.endswith("Router")]:
            _, layers, top_k = forward_with(stock, SEQUENCES[0])[1].shape
            experts = len(getattr(routers[0], "proj", routers[0]).weight)
            routes = [random_routes(50, layers, top_k, 0, experts)[: len(ids) - 1] for ids in SEQUENCES]
            replayed = settings, list(map(played, SEQUENCES, routes)), dict(ranks=4, tp=2, cp=2, ep=2, etp=2)
            cases.append((name, replayed, expected_of(peft, folder / "replayed", routes)))
            four["ep"] = 2
        else:
            cases.append((name, (settings, samples, dict(ranks=4, tp=2, cp=2)), expected))
        cases.append((name, (settings, samples, four), expected))
        cases.append((name, (settings, samples, dict(ranks=4, cp=4)), expected))

    alone = iter(outcomes(None, [case for _, case, _ in cases if not case[2]]))
    together = iter(on_ranks(4, outcomes, [case for _, case, _ in cases if case[2]])[0])
    by_model = {name: [] for name in MODELS}
    for name, (_, _, layout), expected in cases:
        by_model[name].append((layout, next(together if layout else alone), expected))
    return by_model


@pytest.mark.parametrize("name", MODELS)
def test_scores_and_gradients_are_pefts(results, name):
    assert len(results[name]) > 1
    for layout, (logprobs, gradients), (expected_logprobs, expected_gradients) in results[name]:
        assert (logprobs - expected_logprobs).abs().max() < 1e-4, layout
        assert gradients.keys() == expected_gradients.keys()
        for factor, expected in expected_gradients.items():
            assert (gradients[factor] - expected).norm() < 1e-4 * expected.norm(), (layout, factor)
