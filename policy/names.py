"""Which LoRA target a Hugging Face module name belongs to."""

import re

from policy.settings import Target

_PATTERNS: dict[Target, str] = {
    "attention": r"self_attn\.\w+_proj\w*",  # Not the indexer: its top-k passes no gradient.
    "mlp": r"mlp\.\w+_proj",
    "shared_experts": r"mlp\.shared_experts\.\w+_proj",
    "experts": r"mlp\.experts\.\w+_proj",
}


def target_of(module: str) -> Target | None:
    for target, pattern in _PATTERNS.items():
        if re.fullmatch(rf"model\.layers\.\d+\.{pattern}", module):
            return target
    return None
