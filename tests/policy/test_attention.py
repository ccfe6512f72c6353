"""The chunked sparse core against a dense formula, and transformers' GLM on that core against the stock model."""

import copy
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import nibble
from nibble.policy.layers import sparse_attention
from nibble.policy.layers.sequences import PackLayout, Sequences
from nibble.policy.layers.sparse_attention import attend, select_keys, working_bytes
from tests.support.models.oracle import ATTENTION, random_ids
from tests.support.training.allocations import Allocations

HEADS, DIM, VALUE_DIM, TOP_K, SCALE = 3, 12, 8, 8, 0.4
LENGTHS = [37, 1, 8, 9, 33, 7, 7, 40, 20, 8]


def set_budget(monkeypatch, size):
    monkeypatch.setattr(sparse_attention, "working_bytes", lambda device_type: size)


def make_inputs(tokens, dtype=torch.float32, device="cpu"):
    """Queries, keys, the output's gradient, and the indexer's queries, keys and head weights."""
    torch.manual_seed(0)
    shapes = [(HEADS, DIM), (DIM,), (HEADS * VALUE_DIM,), (24, 6), (6,), (24,)]
    return [torch.randn(tokens, *shape).to(device, dtype) for shape in shapes]


def with_gradients(core, inputs, lengths):
    queries, keys, above, *index = inputs
    leaves = [x.detach().requires_grad_() for x in (queries, keys)]
    output = core(*leaves, index, torch.tensor(lengths, device=keys.device))
    return [output.detach(), *torch.autograd.grad(output, leaves, above)]


def chunked(queries, keys, index, lengths):
    layout = PackLayout.of(lengths)
    return attend(queries, keys, VALUE_DIM, SCALE, layout, select_keys(*index, layout, TOP_K))


def dense(queries, keys, index, lengths):
    sample = torch.repeat_interleave(lengths)
    visible = (sample[:, None] == sample).tril()
    ranks = torch.einsum("qhk,qh->qk", (index[0] @ index[1].T).relu(), index[2]).masked_fill(~visible, -torch.inf)
    visible = visible & (ranks >= ranks.topk(TOP_K).values[:, -1:])
    weights = (queries @ keys.T * SCALE).masked_fill(~visible[:, None], -torch.inf).softmax(-1)
    return (weights @ keys[:, :VALUE_DIM]).flatten(1)


def assert_matches_dense(inputs, lengths, tolerance):
    expected = with_gradients(dense, [x.cpu().double() for x in inputs], lengths)
    for ours, theirs in zip(with_gradients(chunked, inputs, lengths), expected, strict=True):
        assert ours.dtype == inputs[0].dtype
        assert (ours.cpu() - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("masked", [1, 3, 10], ids=["gathered", "both", "masked"])
@pytest.mark.parametrize("budget", [1, 12_000, 40_000, 2**25])
def test_outputs_and_gradients_match_the_dense_formula_however_the_pack_is_cut(monkeypatch, budget, masked):
    set_budget(monkeypatch, budget)
    monkeypatch.setattr(sparse_attention, "_masked_up_to", lambda *sizes: masked)
    assert_matches_dense(make_inputs(sum(LENGTHS)), LENGTHS, 1e-6)


@pytest.mark.parametrize("budget", [3000, 2**25])
@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_that_each_take_a_stripe_of_the_queries_do_even_shares_of_the_whole(monkeypatch, ranks, budget):
    set_budget(monkeypatch, budget)
    monkeypatch.setattr(sparse_attention, "_masked_up_to", lambda *sizes: 6)
    layout = PackLayout.of(torch.tensor([20, 3, 30, 28, 1, 29, 39]), torch.tensor([-1, -1, 0, 1, 0, -1, 2]))
    queries, keys, _, *index = make_inputs(150)
    whole, work = attend(queries, keys, VALUE_DIM, SCALE, layout, select_keys(*index, layout, TOP_K)), []
    for rank in range(ranks):
        own = replace(layout, sequences=[batch.striped(rank, ranks) for batch in layout.sequences])
        selection = select_keys(index[0][rank::ranks], index[1], index[2][rank::ranks], own, TOP_K)
        assert_close(attend(queries[rank::ranks], keys, VALUE_DIM, SCALE, own, selection), whole[rank::ranks])
        work.append(sum(int(batch.seen.sum()) for batch in own.sequences))
    assert max(work) < 1.15 * min(work)


@pytest.mark.parametrize("length", [12, 20, 45])
def test_of_keys_that_relu_has_tied_the_latest_are_chosen_however_long_the_sample_goes_on(length):
    queries, keys, weights = make_inputs(length)[3:]
    (chosen,) = select_keys(queries, 0 * keys, weights, PackLayout.of(torch.tensor([length])), TOP_K)
    assert chosen[0].sort().values.tolist() == [list(range(at + 1 - TOP_K, at + 1)) for at in range(TOP_K, length)]


def test_in_bf16_only_the_results_are_rounded(monkeypatch):
    set_budget(monkeypatch, 1)
    inputs = make_inputs(300, torch.bfloat16)
    inputs[4][:4] *= 8  # Many queries choose these keys, so their gradients are sums over many chunks.
    assert_matches_dense(inputs, [300], 2**-9)


def test_the_bits_are_the_same_each_time_and_under_autocast():
    inputs = make_inputs(sum(LENGTHS))
    first = with_gradients(chunked, inputs, LENGTHS)
    with torch.autocast("cpu"):
        assert all(map(torch.equal, first, with_gradients(chunked, inputs, LENGTHS)))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
def test_the_core_matches_the_dense_formula_on_a_gpu(monkeypatch, dtype, tolerance):
    set_budget(monkeypatch, 40_000)
    assert_matches_dense(make_inputs(sum(LENGTHS), dtype, "cuda"), LENGTHS, tolerance)


def test_the_core_makes_nothing_square_and_saves_only_its_inputs(monkeypatch):
    set_budget(monkeypatch, 2**18)
    tokens, saved = 1024, []
    inputs = make_inputs(tokens)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x)
    with hooks, Allocations() as made:
        with_gradients(chunked, inputs, [tokens])
    assert made.most_elements < tokens**2 / 16
    assert saved == [x.data_ptr() for x in inputs[:2]]


def test_past_top_k_the_aggregation_costs_the_same_for_each_further_token():
    def flops(tokens):
        queries, keys, _, *index = make_inputs(tokens)
        layout = PackLayout.of(torch.tensor([tokens]))
        selection = select_keys(*index, layout, TOP_K)
        with FlopCounterMode(display=False) as counter:
            attend(queries, keys, VALUE_DIM, SCALE, layout, selection)
        return counter.get_total_flops()

    assert flops(300) - flops(200) == 100 * 2 * HEADS * TOP_K * (DIM + VALUE_DIM)


@pytest.mark.parametrize("heads", [8, 64])
def test_at_glm_52s_sizes_the_temporaries_stay_within_a_gpus_budget(heads):
    tokens, top_k = 8192, 2048
    with torch.device("meta"):
        queries = torch.empty(tokens, heads, 576, dtype=torch.bfloat16, requires_grad=True)
        keys = torch.empty(tokens, 576, dtype=torch.bfloat16, requires_grad=True)
        index = torch.empty(tokens, 32, 128), torch.empty(tokens, 128), torch.empty(tokens, 32)
        rows = torch.arange(tokens)[None]
        layout = PackLayout([Sequences(rows, rows, rows + 1)], rows[0], rows[0])
    with Allocations() as made:
        output = attend(queries, keys, 512, 1.0, layout, select_keys(*index, layout, top_k))
        torch.autograd.grad(output, (queries, keys), output)
    results = output.nbytes + queries.nbytes + 2 * keys.nbytes + 4 * (tokens - top_k) * top_k
    assert 0.5 * working_bytes("cuda") < made.peak_bytes - results < working_bytes("cuda")


@pytest.fixture
def model(oracle, monkeypatch):
    set_budget(monkeypatch, 60_000)
    return nibble.load(oracle.base, adapter=oracle.adapter)


def padded_batch():
    """No padding, then padding on the left, on the right, in the middle, and nearly everywhere."""
    ids = torch.tensor([random_ids(40, seed) for seed in range(5)])
    mask = torch.ones_like(ids)
    mask[1, :13] = mask[2, 25:] = mask[3, 10:17] = mask[4, :37] = 0
    return ids, mask


def assert_close(ours, theirs):
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_padded_batches_match_transformers(model, oracle):
    ids, mask = padded_batch()
    assert_close(model(ids, attention_mask=mask).logits, oracle.peft(ids, attention_mask=mask).logits)


def test_a_pack_matches_its_samples_alone(model, oracle):
    samples = [torch.tensor([random_ids(length, length)]) for length in (30, 5, 27)]
    positions = torch.cat([torch.arange(sample.shape[1]) for sample in samples])[None]
    packed = model(torch.cat(samples, 1), position_ids=positions, cu_seq_lens_q=torch.tensor([0, 30, 35, 62]))
    assert_close(packed.logits, torch.cat([oracle.peft(sample).logits for sample in samples], 1))


def test_a_cache_filled_in_pieces_matches_one_pass(model, oracle):
    (ids, mask), cache, pieces = padded_batch(), None, []
    for start, end in [(0, 9), (9, 10), (10, 24), (24, 25), (25, 40)]:
        output = model(ids[:, start:end], attention_mask=mask[:, :end], cache=cache, use_cache=True)
        cache = output.cache
        pieces.append(output.logits)
    assert_close(torch.cat(pieces, 1), oracle.peft(ids, attention_mask=mask).logits)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"use_cache": False}])
def test_generate_matches_transformers_across_top_k(model, oracle, options):
    ids, mask = (x[:2, :14] for x in padded_batch())
    keys = dict(attention_mask=mask, max_new_tokens=8, output_logits=True, return_dict_in_generate=True, **options)
    ours, theirs = (one.generate(ids, pad_token_id=0, **keys) for one in (model, oracle.peft))
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize(
    ("options", "reentrant"), [({}, None), ({}, True), ({"lora_bias": True}, False), ({"use_dora": True}, None)]
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_pefts_lora_gets_its_gradients_with_and_without_checkpointing(oracle, monkeypatch, options, reentrant):
    set_budget(monkeypatch, 60_000)
    ids, mask = padded_batch()
    gradients = []
    for base in (nibble.load(oracle.base), copy.deepcopy(oracle.stock)):
        if reentrant is not None:
            base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        wrapped = get_peft_model(base, LoraConfig(r=4, target_modules=ATTENTION, **options)).train()
        trained = {name: parameter for name, parameter in wrapped.named_parameters() if parameter.requires_grad}
        torch.manual_seed(0)
        for parameter in trained.values():
            parameter.data = 0.1 * torch.randn_like(parameter)
        wrapped(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss.backward()
        gradients.append({name: parameter.grad for name, parameter in trained.items()})
    ours, theirs = gradients
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert_close(ours[name], theirs[name])


def test_what_the_core_cannot_honour_is_refused(model):
    ids = torch.tensor([random_ids(6, 0)])
    with pytest.raises(nibble.InputError, match=r"attention_mask is \[1, 1, 6, 6\]"):
        model(ids, attention_mask=torch.ones(1, 1, 6, 6, dtype=torch.bool))
    with pytest.raises(nibble.InputError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(nibble.InputError, match="nothing cached"):
        model(ids, cache=model(ids, use_cache=True).cache, cu_seq_lens_q=torch.tensor([0, 2, 6]))
    activated = LoraConfig(target_modules=["kv_b_proj"], alora_invocation_tokens=[1], task_type="CAUSAL_LM")
    with pytest.raises(nibble.InputError, match="activated LoRA"):
        get_peft_model(copy.deepcopy(model), activated)(ids)
    model.config.attention_dropout = 0.1
    with pytest.raises(nibble.InputError, match="attention_dropout"):
        model.train()(ids)
