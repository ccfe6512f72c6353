"""Teach a frozen 4-bit language model to caption images, by training only a projector in front of it.

Run `python examples/image_projector.py [BASE]`. BASE is a folder or a hub id, and by default tiny-glm.
"""

import itertools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, ByT5Tokenizer

import nibble

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1)}
HALVES = {"top": (slice(0, 4), slice(0, 8)), "bottom": (slice(4, 8), slice(0, 8)), "left": (slice(0, 8), slice(0, 4))}
IMAGE_TOKENS = 4


def make_batch() -> tuple[Tensor, list[str]]:
    """Noisy images `[9, 8, 8, 3]`, each with one half coloured, and their captions."""
    pairs = list(itertools.product(COLOURS, HALVES))
    images = 0.1 * torch.randn(len(pairs), 8, 8, 3)
    for image, (colour, half) in zip(images, pairs, strict=True):
        image[HALVES[half]] += torch.tensor(COLOURS[colour])
    return images, [f"{colour} {half}" for colour, half in pairs]


def make_projector(width: int) -> nn.Module:
    """From an image to `IMAGE_TOKENS` embeddings."""
    return nn.Sequential(nn.Flatten(), nn.Linear(8 * 8 * 3, IMAGE_TOKENS * width), nn.Unflatten(1, (-1, width)))


def caption_loss(model: Any, tokenizer: Any, projector: nn.Module, images: Tensor, captions: list[str]) -> Tensor:
    # Padding on the right comes after every token that is scored, so it needs no attention mask.
    text = tokenizer(captions, padding=True, padding_side="right", add_special_tokens=False, return_tensors="pt")
    words = model.get_input_embeddings()(text.input_ids)
    embeddings = torch.cat([projector(images).to(words.dtype), words], dim=1)
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)
    return model(inputs_embeds=embeddings, labels=nn.functional.pad(labels, (IMAGE_TOKENS, 0), value=-100)).loss


def main(base: str = "tiny-glm") -> None:
    torch.manual_seed(0)
    model = nibble.load(base)
    # tiny-glm is random and knows no language, so plain bytes do for it.
    tokenizer: Any = ByT5Tokenizer() if base == "tiny-glm" else AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    projector = make_projector(model.config.hidden_size)
    optimizer = torch.optim.Adam(projector.parameters(), lr=3e-3)
    for step in range(201):
        loss = caption_loss(model, tokenizer, projector, *make_batch())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
