"""Every family's exported adapter, in stock PEFT on the checkpoint as it is published."""

import pytest
from transformers import AutoModelForCausalLM

import nibble
from tests.policy.lora.test_export import export, in_stock_peft, make_run
from tests.policy.lora.test_other_linears import on_everything
from tests.support.engines.agreement import assert_same_logits, logits_of
from tests.support.models.published import WRAPPERS, load_published, save_published
from tests.support.models.stock_models import KINDS, make_stock

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")]

CASES = {kind: (kind, kind in WRAPPERS) for kind in KINDS}
CASES |= {f"{kind} alone": (kind, False) for kind in ("deepseek_v3", "gemma3_text")}


def stock_of(kind):
    """With its tower, Gemma 3 ignores a cap on its logits. No published one has a cap."""
    return make_stock(kind, **({"final_logit_softcapping": None} if kind == "gemma3_text" else {}))


def as_a_user_loads(folder, kind):
    """AutoModelForCausalLM gives Qwen3.5 without its tower, and knows neither Kimi K2.5 nor Mistral 3."""
    return AutoModelForCausalLM.from_pretrained(folder) if kind.startswith("qwen3_5") else load_published(folder)


@pytest.mark.parametrize(("kind", "has_tower"), CASES.values(), ids=CASES)
def test_stock_peft_gives_our_logits(tmp_path, kind, has_tower):
    stock, base = stock_of(kind), tmp_path / "base"
    (save_published if has_tower else type(stock).save_pretrained)(stock, base)
    is_routed = any(".experts." in name for name in stock.state_dict())
    for experts in ("per_expert", "shared_outer")[: 1 + is_routed]:
        keys = f"model.base={base}", "model.quant=none", "model.lora.rank=3", f"model.lora.experts={experts}"
        run = make_run(tmp_path / experts, *keys)
        ours, exported = nibble.load(base, "none", run / "adapter"), export(run, "peft")
        assert (logits_of(ours) - logits_of(stock)).abs().max() > 0.1
        assert_same_logits(in_stock_peft(as_a_user_loads(base, kind), exported), ours)
        assert_same_logits(nibble.load(base, "none", exported), ours)


@pytest.mark.parametrize("kind", KINDS)
def test_pefts_adapter_on_everything_comes_in_and_goes_out_unchanged(tmp_path, kind):
    """It is made on the model with its tower, if there is one, and adapts that too."""
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_published(stock_of(kind), base)
    peft = on_everything(load_published(base))
    peft.save_pretrained(adapter, save_embedding_layers=True)
    assert_same_logits(nibble.load(base, "none", adapter), peft)
    run = make_run(tmp_path, f"model.base={base}", f"model.warm_start={adapter}", "model.quant=none")
    assert_same_logits(in_stock_peft(as_a_user_loads(base, kind), export(run, "peft")), peft)
