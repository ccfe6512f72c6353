"""A random GLM of 11M parameters, as nibble and as its peers train it."""

import json
import logging
import multiprocessing
import re
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM, PreTrainedTokenizerFast, TrainerCallback

import nibble
from nibble.core.progress import stderr
from nibble.policy.base.prepare import quantize
from nibble.policy.layers.experts import RoutedExperts

from support.contest import THREADS, Paced

WORDS, RANK = 1024, 16
IMPLEMENTATIONS = ("eager", "grouped_mm")  # Of transformers' experts.
_SHAPE: dict[str, Any] = dict(
    vocab_size=WORDS,
    hidden_size=256,
    intermediate_size=512,
    moe_intermediate_size=128,
    num_hidden_layers=4,
    first_k_dense_replace=1,
    n_routed_experts=32,
    num_experts_per_tok=4,
    num_attention_heads=4,
    num_key_value_heads=4,
    q_lora_rank=128,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    v_head_dim=32,
    index_head_dim=32,
    index_n_heads=16,
    index_topk=8192,  # No benchmark has sequences that long, so start-up needs no long canary.
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=None,
)


def make_tokenizer() -> Any:
    """Each word is its id. The model has no logit for the end token, so every reply is as long as it may be."""
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)} | {"<eos>": WORDS}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", padding_side="left")


def write_base(folder: Path, **changes: Any) -> Path:
    """In NVFP4."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model: Any = GlmMoeDsaForCausalLM(GlmMoeDsaConfig(**_SHAPE | changes))
    model.bfloat16().save_pretrained(folder / "bf16")
    make_tokenizer().save_pretrained(folder / "bf16")
    quantize(str(folder / "bf16"), folder / "nvfp4", "nvfp4", "cpu")
    return folder / "nvfp4"


def use_decoded_experts(stock: Any, base: Path) -> None:
    """Give any model of transformers the experts that its 4-bit `base` decodes to."""
    for name, module in nibble.load(base).named_modules():
        if isinstance(module, RoutedExperts):
            stacks: Any = module.stacks
            gate, up, down = (torch.stack(list(map(stack.matrix, range(module.num_experts)))) for stack in stacks)
            stock.get_parameter(f"{name}.gate_up_proj").data = torch.cat([gate, up], dim=1).to(stock.dtype)
            stock.get_parameter(f"{name}.down_proj").data = down.to(stock.dtype)


def peer_model(base: Path, implementation: str) -> Any:
    """Stock transformers in fp32, on the weights that `base` decodes to, with a PEFT adapter on nibble's targets."""
    stock = GlmMoeDsaForCausalLM.from_pretrained(
        base.with_name("bf16"), dtype=torch.float32, experts_implementation=implementation
    )
    use_decoded_experts(stock, base)
    linears = [
        name
        for name, module in stock.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name and ".indexer." not in name
    ]
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    torch.manual_seed(0)
    return get_peft_model(stock, LoraConfig(r=RANK, lora_alpha=RANK, target_modules=linears, target_parameters=experts))


def peer_options(folder: Path, steps: int, lr: float) -> dict[str, Any]:
    """For transformers' `TrainingArguments`: nibble's optimizer, and nothing that costs time without need."""
    return dict(
        output_dir=str(folder),
        max_steps=steps,
        learning_rate=lr,
        lr_scheduler_type="constant",
        adam_beta2=0.99,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


class PacedPeer:
    """A trainer of transformers that takes so many `updates` for each call.

    It has a process of its own, as OpenMP's threads stop spinning, and slow down, when several teams share one.
    """

    def __init__(self, make: Callable[[], Any], updates: int = 1) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        context.Process(target=_serve, args=[make, updates, theirs], daemon=True).start()

    def __call__(self) -> Any:
        """After the last step, one more call returns the trainer's logs."""
        self._pipe.send(None)
        return self._pipe.recv()


def _serve(make: Callable[[], Any], updates: int, pipe: Connection) -> None:
    class Pause(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *rest: Any, **kwargs: Any) -> None:
            if state.global_step % updates == 0:
                pipe.send(None)
                pipe.recv()

    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    trainer = make()
    trainer.callback_handler.callbacks[1:] = [Pause()]  # The others print.
    pipe.recv()
    with suppress(EOFError):  # It lost its trial, and was dropped.
        trainer.train()
        pipe.send(trainer.state.log_history[:-1])


def paced_run(folder: Path, **recipe: Any) -> Paced:
    """`nibble train`, with its Ray actors, its checks and its records. The run goes in `folder`."""
    folder.mkdir()
    defaults = dict(run_dir=str(folder / "run"), eval={"episodes": 0}, checkpoint={"every": 1000})
    (path := folder / "recipe.yaml").write_text(json.dumps(defaults | {"wandb": {"mode": "disabled"}} | recipe))

    def loop(pause: Callable[[], None]) -> None:
        class Pause(logging.Handler):
            def handle(self, record: logging.LogRecord) -> bool:
                if re.match(r"(sft|dapo) step \d+/", record.getMessage()):
                    pause()
                return True

        stderr._force_terminal = False  # A terminal gets a bar in place of a line for each step.
        log = logging.getLogger("nibble")
        log.setLevel(logging.INFO)
        log.handlers, log.propagate = [Pause()], False
        with mock.patch("nibble.rl.commands.api.print_summary"):
            nibble.train(path)

    return Paced(loop)


def metrics_of(folder: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines()))
