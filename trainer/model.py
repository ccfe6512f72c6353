"""Building the Megatron model, and filling it from a base and an adapter."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor

from policy.adapter import Adapter
from policy.base import Base
from policy.devices import Precision
from policy.errors import CheckFailed
from policy.names import PROJECTIONS
from trainer.architectures import blueprint_of
from trainer.attention import PackState
from trainer.layers import Experts, Norm

_OUTER_MODULES = {
    "embedding.word_embeddings": ["model.embed_tokens"],
    "decoder.final_layernorm": ["model.norm"],
    "output_layer": ["lm_head"],
}
_TENSORS = {"weight": "weight", "bias": "bias", "expert_bias": "e_score_correction_bias"}


class LanguageModel(MegatronModule):
    """Megatron's embedding, decoder and head, with logits only where they are asked for."""

    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = True

    def __init__(self, hf_config: Any, dtype: torch.dtype) -> None:
        blueprint = blueprint_of(
            hf_config,
            params_dtype=dtype,
            transformer_impl="local",
            use_cpu_initialization=True,
            perform_initialization=False,
            calculate_per_token_loss=True,
            moe_token_dispatcher_type="alltoall",
            moe_router_dtype="fp32",
            # Megatron's defaults suit pretraining. Any of these would part the trainer's model from the engine's.
            hidden_dropout=0.0,
            attention_dropout=0.0,
            moe_router_bias_update_rate=0.0,
            moe_router_load_balancing_type="none",
        )
        config = blueprint.config
        super().__init__(config)
        self.blueprint, self.rotary, self.tied = blueprint, blueprint.rotary, hf_config.tie_word_embeddings
        self.embedding = LanguageModelEmbedding(config, hf_config.vocab_size, hf_config.max_position_embeddings, "none")
        self.decoder = TransformerBlock(config, TransformerBlockSubmodules(blueprint.layers, Norm))
        self.output_layer = ColumnParallelLinear(
            config.hidden_size,
            hf_config.vocab_size,
            config=config,
            init_method=config.init_method,
            bias=False,
            skip_weight_param_allocation=self.tied,
        )

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(tensors[0])

    def forward(self, ids: Tensor, lengths: Tensor, rows: Tensor) -> Tensor:
        """`ids` is samples of `lengths`, end to end. Returns fp32 `[rows, vocabulary]`."""
        pack = PackState.of(lengths)
        hidden = self.embedding(ids[None], None) * self.blueprint.embedding_multiplier
        rotation = None if self.rotary is None else torch.cat(self.rotary(hidden, pack.layout.positions[None]))
        hidden = self.decoder(hidden, None, rotary_pos_emb=rotation, packed_seq_params=pack)
        head = self.embedding.word_embeddings.weight if self.tied else None
        logits = self.output_layer(hidden.index_select(0, rows), head)[0].squeeze(1).float()
        # Dividing by 1 would copy the largest tensor of the pass.
        return logits if self.blueprint.logits_divisor == 1 else logits / self.blueprint.logits_divisor


def build_model(base: Base, precision: Precision, adapter: Adapter) -> LanguageModel:
    model = LanguageModel(base.config, precision.activations).requires_grad_(False)
    unfilled = {id(parameter): name for name, parameter in model.named_parameters()}
    unread, unplaced = dict(base.shapes), dict(adapter.loras)
    for module, sources in _modules_with_sources(model):
        if isinstance(module, Experts):
            module.routed = base.read_experts(sources[0], dtype=precision.activations)
            for projection in PROJECTIONS:
                del unread[f"{sources[0]}.{projection}.weight"]
                if lora := unplaced.pop(f"{sources[0]}.{projection}", None):
                    module.routed.attach(projection, lora)
            continue
        for ours, theirs in _TENSORS.items():
            if (tensor := getattr(module, ours, None)) is not None:
                names = [f"{source}.{theirs}" for source in sources]
                _fill(tensor, names, base, precision)
                unfilled.pop(id(tensor), None)
                for name in names:
                    del unread[name]
        if any(source in unplaced for source in sources):
            module.loras.extend(unplaced.pop(source, None) for source in sources)
    if left_over := [*unfilled.values(), *unread, *unplaced]:
        raise CheckFailed(f"the trainer's name map does not cover {left_over[0]}: this is a bug in nibble")
    return model


def _fill(tensor: Tensor, names: list[str], base: Base, precision: Precision) -> None:
    stored = torch.cat([base.read(name) for name in names])
    if stored.shape != tensor.shape:
        shapes = f"{list(tensor.shape)} for {' and '.join(names)}, not {list(stored.shape)}"
        raise CheckFailed(f"the trainer's config map gives {shapes}: this is a bug in nibble")
    tensor.data = stored.to(base.dtype_of(names[0], precision.activations))


def _modules_with_sources(model: LanguageModel) -> Iterator[tuple[Any, list[str]]]:
    """Each module that may hold weights, and the Hugging Face modules that they come from."""
    for name, module in list(model.named_modules()):
        if name in _OUTER_MODULES:
            yield module, _OUTER_MODULES[name]
        elif name.startswith("decoder.layers."):
            layer, _, inner = name.removeprefix("decoder.layers.").partition(".")
            if sources := model.blueprint.names.get(inner):
                yield module, [f"model.layers.{layer}.{source}" for source in sources]
