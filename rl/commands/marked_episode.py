"""An episode's samples as text, with the tokens that carry a loss marked."""

from collections.abc import Callable, Sequence
from itertools import groupby

from nibble.core.messages import Ids, Sample

OPEN, CLOSE = "⟦", "⟧"
_MOST_SAMPLES, _MOST_STRETCHES, _MOST_CHARACTERS = 3, 16, 2000


def marked(samples: Sequence[Sample], decode: Callable[[Ids], str]) -> str:
    lines = []
    for number, sample in enumerate(samples[:_MOST_SAMPLES], start=1):
        sizes = f"{len(sample.ids):,} tokens, of which the {len(sample.targets):,} in {OPEN}{CLOSE} carry a loss"
        lines += [f"--- sample {number} of {len(samples)}: {sizes}", _text(sample, decode)]
    return "\n".join(lines)


def _text(sample: Sample, decode: Callable[[Ids], str]) -> str:
    stretches, done = list[str](), ""
    for is_target, places in groupby(range(len(sample.ids)), frozenset(sample.targets).__contains__):
        if len(stretches) == _MOST_STRETCHES:
            return "".join(stretches) + "\n[the later turns are left out]"
        whole = decode(sample.ids[: max(places) + 1])  # Decoded alone, a stretch could lose its first space.
        text, done = _shortened(whole[len(done) :]), whole
        stretches.append(OPEN + text + CLOSE if is_target else text)
    return "".join(stretches)


def _shortened(text: str) -> str:
    if (over := len(text) - _MOST_CHARACTERS) <= 0:
        return text
    return f"{text[: _MOST_CHARACTERS // 2]}[{over:,} characters are left out]{text[-_MOST_CHARACTERS // 2 :]}"
