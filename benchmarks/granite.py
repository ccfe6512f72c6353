"""What 4 bits save and cost on a real model, Granite 3.1 1B-A400M. Downloads 2.7 GB.

The reference is stock transformers on the bf16 weights, computing in fp32. Exits 1 if quant="none" differs from it.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import nibble
from nibble.policy.base.prepare import quantize
from nibble.policy.base.source import find_source
from nibble.policy.models.targets import target_of

BASE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The model knows the licence almost by heart, and has never seen the other. Editing either moves the figures.
TEXTS, TOKENS = ("LICENSE", "benchmarks/support/prose.txt"), 1024
QUESTION = "In one sentence, why is the sky blue?"
TOLERANCE = 1e-3  # Of a log-probability. The experts' outputs are summed in another order.


def report_memory(model: Any) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]  # The tied head counts once.
    experts = sum(tensor.nbytes for name, tensor in tensors if ".experts." in name)
    whole = sum(tensor.nbytes for _, tensor in tensors)
    print(f"  in memory with {model.dtype}: experts {experts / 1e6:.0f} MB, whole model {whole / 1e6:.0f} MB")


def report_disk(folder: Path) -> None:
    experts, paths = 0, list(folder.glob("*.safetensors"))
    for path in paths:
        with safe_open(path, "pt") as file:
            names = (name for name in file.keys() if target_of(name.rpartition(".")[0]) == "experts")
            experts += sum(file.get_tensor(name).nbytes for name in names)
    whole = sum(path.stat().st_size for path in paths)
    print(f"  on disk: experts {experts / 1e6:.0f} MB, whole model {whole / 1e6:.0f} MB")


def predict(model: Any, texts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Log-probabilities `[tokens, vocabulary]`."""
    return {name: model(tokens[None], use_cache=False).logits[0].log_softmax(-1) for name, tokens in texts.items()}


def report_quality(predictions: dict[str, Tensor], references: dict[str, Tensor], texts: dict[str, Tensor]) -> None:
    for name, tokens in texts.items():
        logprobs, reference = predictions[name], references[name]
        kl = (reference.exp() * (reference - logprobs)).sum(-1).mean()
        agreement = (logprobs.argmax(-1) == reference.argmax(-1)).float().mean()
        perplexity = torch.nn.functional.nll_loss(logprobs[:-1], tokens[1:]).exp()
        print(f"  {name}, {len(tokens):,} tokens: mean KL {kl:.3f} nats", end="")
        print(f", same top token {agreement:.1%}, perplexity {perplexity:.2f}")


def report_answer(model: Any, tokenizer: Any) -> None:
    prompt = tokenizer.apply_chat_template(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}],  # The default has a date.
        add_generation_prompt=True,
        return_tensors="pt",
    )
    answer = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0, prompt.input_ids.shape[1] :]
    print(f"  {QUESTION} {tokenizer.decode(answer, skip_special_tokens=True)!r}", flush=True)


@torch.no_grad()
def main() -> None:
    transformers.logging.disable_progress_bar()
    logging.disable(logging.INFO)
    source = find_source(BASE).folder
    tokenizer: Any = AutoTokenizer.from_pretrained(source, clean_up_tokenization_spaces=False)
    root = Path(__file__).parents[1]
    texts = {name: torch.tensor(tokenizer.encode((root / name).read_text("utf-8"))[:TOKENS]) for name in TEXTS}

    print(f"{BASE}\nstock transformers")
    report_disk(source)
    report_memory(AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16))
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    report_memory(model)
    references = predict(model, texts)
    report_quality(references, references, texts)
    report_answer(model, tokenizer)
    del model

    unquantized = predict(nibble.load(BASE, "none", dtype=torch.float32), texts)
    gap = torch.stack([(unquantized[name] - references[name]).abs().max() for name in TEXTS]).max()
    print(f'quant="none": no log-probability is more than {gap:.1e} from stock transformers')

    for form in ("nvfp4", "nf4"):
        with tempfile.TemporaryDirectory() as scratch:
            folder, start = Path(scratch, form), time.perf_counter()
            quantize(str(source), folder, form, "cpu")
            print(f"{form}: quantized in {time.perf_counter() - start:.1f} s")
            report_disk(folder)
            report_memory(nibble.load(folder, dtype=torch.bfloat16))
            model = nibble.load(folder, dtype=torch.float32)
            report_memory(model)
            report_quality(predict(model, texts), references, texts)
            report_answer(model, tokenizer)
    sys.exit(0 if gap < TOLERANCE else 1)


if __name__ == "__main__":
    main()
