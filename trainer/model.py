"""Building the Megatron model, and filling it from a base and an adapter."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor, nn

from policy.adapter import Adapter
from policy.base import Base
from policy.errors import CheckFailed
from policy.precision import Precision
from trainer import glm
from trainer.attention import PackState
from trainer.layers import Experts, Norm

_OUTER_MODULES = {
    "embedding.word_embeddings": ["model.embed_tokens"],
    "decoder.final_layernorm": ["model.norm"],
    "output_layer": ["lm_head"],
}


class LanguageModel(MegatronModule):
    """Megatron's embedding, decoder and head, with logits only where they are asked for."""

    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = True

    def __init__(self, hf_config: Any, dtype: torch.dtype) -> None:
        config = glm.megatron_config(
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
        super().__init__(config)
        self.embedding = LanguageModelEmbedding(config, hf_config.vocab_size, hf_config.max_position_embeddings, "none")
        self.decoder = TransformerBlock(config, TransformerBlockSubmodules(glm.layer_specs(hf_config, config), Norm))
        self.output_layer = ColumnParallelLinear(
            config.hidden_size, hf_config.vocab_size, config=config, init_method=config.init_method, bias=False
        )

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(tensors[0])

    def forward(self, ids: Tensor, lengths: Tensor, rows: Tensor) -> Tensor:
        """`ids` is samples of `lengths`, end to end. Returns fp32 `[rows, vocabulary]`."""
        hidden = self.decoder(self.embedding(ids[None], None), None, packed_seq_params=PackState.of(lengths))
        return self.output_layer(hidden.index_select(0, rows))[0][:, 0].float()


def build_model(base: Base, precision: Precision, adapter: Adapter) -> LanguageModel:
    model = LanguageModel(base.config, precision.activations).requires_grad_(False)
    unfilled = {id(parameter): name for name, parameter in model.named_parameters()}
    unread, unplaced = dict(base.shapes), dict(adapter.loras)
    for module, sources in _modules_with_sources(model):
        if isinstance(module, Experts):
            module.routed = base.read_experts(sources[0], range(base.config.n_routed_experts))
            for projection in module.routed.stacks:
                del unread[f"{sources[0]}.{projection}.weight"]
                if lora := unplaced.pop(f"{sources[0]}.{projection}", None):
                    module.routed.loras[projection] = lora
            continue
        for ours, theirs in glm.TENSORS.items():
            if (tensor := getattr(module, ours, None)) is not None:
                names = [f"{source}.{theirs}" for source in sources]
                tensor.data = torch.cat([base.read(name) for name in names]).to(precision.of_weight(names[0]))
                unfilled.pop(id(tensor), None)
                for name in names:
                    del unread[name]
        for source in sources:
            if source in unplaced:
                module.loras.append(unplaced.pop(source))
    if left_over := [*unfilled.values(), *unread, *unplaced]:
        raise CheckFailed(f"the trainer's name map does not cover {left_over[0]}: this is a bug in nibble")
    return model


def _modules_with_sources(model: nn.Module) -> Iterator[tuple[Any, list[str]]]:
    """Each module that holds weights, and the Hugging Face modules that they come from."""
    for name, module in list(model.named_modules()):
        if name in _OUTER_MODULES:
            yield module, _OUTER_MODULES[name]
        elif name.startswith("decoder.layers."):
            layer, _, inner = name.removeprefix("decoder.layers.").partition(".")
            if inner in glm.LAYER_MODULES:
                yield module, [f"model.layers.{layer}.{source}" for source in glm.LAYER_MODULES[inner]]
