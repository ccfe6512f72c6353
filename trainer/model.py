"""One rank's part of the Megatron model."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor

from policy.cuts import Cut
from policy.names import layer_of
from trainer.architectures import blueprint_of
from trainer.attention import PackState
from trainer.batching import Pack
from trainer.layers import Norm
from trainer.layout import Divisible
from trainer.routing import Replay, ReplayingRouter, RouteFormat
from trainer.settings import TrainerSettings
from trainer.vocabulary import Words

# Megatron's defaults suit pretraining. Any of these would part the trainer's model from the engine's.
FROZEN_MODEL_OPTIONS = dict(
    hidden_dropout=0.0, attention_dropout=0.0, moe_router_bias_update_rate=0.0, moe_router_load_balancing_type="none"
)


class LanguageModel(MegatronModule):
    """Megatron's decoder between our embedding and head, as far as this rank's pipeline stage goes."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False  # Even tied ones: they are frozen, so there is no gradient to share.

    def __init__(self, model: Divisible, settings: TrainerSettings, dtype: torch.dtype) -> None:
        stages = model.stages(settings.pp)
        blueprint = blueprint_of(model.config, **_run_options(settings, stages, dtype))
        super().__init__(blueprint.config)
        self.blueprint, self.rotary = blueprint, blueprint.rotary
        self.share: Mapping[str, Cut] = model.share(settings.layout, torch.distributed.get_rank())
        self.layers = stages[parallel_state.get_pipeline_model_parallel_rank()]
        self.pre_process, self.post_process = self.layers is stages[0], self.layers is stages[-1]

        with_stacks = {layer_of(name) for name, shape in model.shapes.items() if len(shape) == 3}
        routed = [layer for layer in range(self.config.num_layers) if layer in with_stacks]
        self.route_format = RouteFormat(tuple(routed), self.config.moe_router_topk, self.config.num_moe_experts or 0)
        for layer in routed:  # Megatron's spec provider has no say in the router.
            blueprint.layers[layer].submodules.mlp.keywords["submodules"].router = ReplayingRouter

        specs = TransformerBlockSubmodules([blueprint.layers[layer] for layer in self.layers], Norm)
        self.decoder = TransformerBlock(
            self.config, specs, pre_process=self.pre_process, post_process=self.post_process
        )
        self.embedding, self.head = (
            Words(self.share[name][0], self.config.hidden_size, dtype) if name in self.share else None
            for name in ("model.embed_tokens.weight", "lm_head.weight")
        )

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(tensors[0])

    def forward(self, pack: Pack, temperature: float, with_entropy: bool, replay: Replay | None = None) -> Tensor:
        """The last stage gives `[targets, 2]`, log-probability and entropy. The others give their hidden states."""
        state = PackState.of(pack, replay)
        hidden = self._embed(pack.ids) if self.pre_process else self.decoder.input_tensor
        rotation = None if self.rotary is None else torch.cat(self.rotary(hidden, state.layout.positions[None]))
        hidden = self.decoder(hidden, None, rotary_pos_emb=rotation, packed_seq_params=state)
        if not self.post_process:
            return hidden
        head: Any = self.head or self.embedding
        return head.score(hidden, pack, temperature * self.blueprint.logits_divisor, with_entropy)

    def _embed(self, ids: Tensor) -> Tensor:
        assert self.embedding is not None
        hidden = self.embedding.embed(ids) * self.blueprint.embedding_multiplier
        return start_of_graph(hidden) if self.config.recompute_granularity else hidden


def start_of_graph(hidden: Tensor) -> Tensor:
    """A recomputed layer gets a backward pass only if its input needs a gradient, and the embedding is frozen."""
    return hidden.requires_grad_(torch.is_grad_enabled())


def _run_options(settings: TrainerSettings, stages: list[range], dtype: torch.dtype) -> dict[str, Any]:
    options: dict[str, Any] = dict(
        params_dtype=dtype,
        pipeline_dtype=dtype,
        transformer_impl="local",
        use_cpu_initialization=True,
        perform_initialization=False,
        calculate_per_token_loss=True,
        moe_token_dispatcher_type="alltoall",
        moe_router_dtype="fp32",
        variable_seq_lengths=True,
        tensor_model_parallel_size=settings.tp,
        sequence_parallel=settings.tp > 1,
        pipeline_model_parallel_size=settings.pp,
        expert_model_parallel_size=settings.ep,
        expert_tensor_parallel_size=settings.etp,
    )
    if settings.pp > 1:
        stage_layers = [["decoder"] * len(layers) for layers in stages]
        options["pipeline_model_parallel_layout"] = [
            ["embedding", *stage_layers[0]],
            *stage_layers[1:-1],
            [*stage_layers[-1], "loss"],
        ]
    if settings.recompute:
        options |= dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    return options | FROZEN_MODEL_OPTIONS
