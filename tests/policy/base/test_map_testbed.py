import hashlib
import json

import gymnasium
import pytest
import safetensors.torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nibble.policy.base.source import find_tokenizer
from nibble.rl.recipe.loading import load_recipe
from tests.support.models.oracle import stored_in


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(find_tokenizer("tiny-map"))


def test_it_is_the_same_everywhere_and_in_every_release(tokenizer):
    """Stored adapters were trained on these very bytes and token ids."""
    weights = safetensors.torch.save(stored_in(find_tokenizer("tiny-map")), {"format": "pt"})
    vocabulary = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
    assert [hashlib.sha256(one).hexdigest()[:16] for one in (weights, vocabulary)] == [
        "b0f62f7ffdf92886",
        "bf07b47d115e5f71",
    ]


@pytest.mark.parametrize(
    "text", ["y:-0.3 rise:5\n.M>S\n#~A+", "naïve 日本語 🍄\n\ttwo  spaces ", "running, jumpy x9 ; 's"]
)
def test_its_tokenizer_gives_any_text_back(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_row_of_the_recipes_map_is_two_tokens_and_a_press_is_one(tokenizer):
    env = gymnasium.make("nibble/Mario-v0", **load_recipe("mario-map").env.args | {"start_anywhere": False})
    env.reset(seed=0)
    text = env.step("walk x8")[0]
    ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]
    pieces = [tokenizer.decode([one]) for one in ids]
    rows = [piece for row in text.splitlines()[1:] for piece in ("\n" + row[:4], row[4:])]
    assert (pieces[0], pieces[-17:]) == ("<user>", [*rows, "<assistant>"]) and len(pieces) == 24
    assert [tokenizer.decode([one]) for one in tokenizer.encode("walk x2, jump")] == ["walk", " x2", ", jump"]


def test_stock_transformers_loads_it_and_tiles_of_a_kind_lie_together(tokenizer):
    embeddings = AutoModelForCausalLM.from_pretrained(find_tokenizer("tiny-map")).get_input_embeddings().weight
    brick, prize, enemy, moved = (embeddings[tokenizer.encode(text)[0]] for text in ("..#.", "..?.", "..E.", ".#.."))
    assert 2 * (brick - prize).norm() < min((brick - enemy).norm(), (brick - moved).norm())
