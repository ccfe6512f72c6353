"""A tiny chat model whose every token is a whole reply, so that a group's rewards differ without any training."""

import json
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.models.chat_bases import TEMPLATES, chat_base

SMALL = ("dapo.groups=2", "dapo.group_size=8", "dapo.max_rounds=4", "rollout.max_tokens=1", "env.workers=1")


def guessing_base(replies):
    """Writes a base that picks among the replies about evenly. Returns the overrides that train it in small steps."""
    tokenizer = chat_base(folder := Path("base").absolute(), TEMPLATES["qwen3"])
    tokenizer.add_tokens(list(replies))
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.2
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(list(replies)), 0] = 4
    model.save_pretrained(folder)
    return f"model.base={folder}", "model.quant=none", "wandb.mode=disabled", *SMALL


def stored_episodes(run):
    """Those of training, step by step."""
    files = sorted(Path(run).glob("episodes/dapo-*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]
