"""One rank's part of the model: transformers' decoder, cut to a pipeline stage, as Megatron's schedule calls it."""

import copy
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nibble.policy.layers.dense_attention import IN_PACK
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.layers.sequences import PackPass
from nibble.policy.models.registry import family_of
from nibble.trainer.batching import Pack
from nibble.trainer.model.delta_nets import SampleBySample
from nibble.trainer.model.dispatch import DispatchedExperts
from nibble.trainer.model.routing import Replay, ReplayingRouter, RouteFormat
from nibble.trainer.model.vocabulary import EmbeddingShard, VocabShard
from nibble.trainer.parallel import tensor_parallel
from nibble.trainer.parallel.layout import ModelGeometry
from nibble.trainer.parallel.process_group import stripes
from nibble.trainer.settings import TrainerSettings


@dataclass
class PackState(PackPass):
    replay: Replay | None = None
    received: Tensor | None = None
    """The hidden states from the stage before."""
    recompute: bool = False


class LanguageModel(MegatronModule):
    """`stock` is transformers' model, with this rank's share of the base and of the adapter in it. It is taken apart.

    Between layers, a rank has `[1, tokens / (cp x tp), hidden]`: its part of the pack.
    """

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False  # Even tied ones: they are frozen, so there is no gradient to share.

    def __init__(self, stock: Any, model: ModelGeometry, settings: TrainerSettings) -> None:
        anatomy, hf, stages = model.anatomy, stock.config, model.stages(settings.pp)
        experts = max((shape[0] for shape in anatomy.routed.values()), default=0)
        self.route_format = RouteFormat(tuple(anatomy.routed), anatomy.top_k, experts)
        super().__init__(_megatron_config(hf, self.route_format, settings))
        self.layers = stages[parallel_state.get_pipeline_model_parallel_rank()]
        self.pre_process, self.post_process = self.layers is stages[0], self.layers is stages[-1]
        self._received: Tensor | None = None
        share = model.share(settings.layout, torch.distributed.get_rank())

        hf._attn_implementation = IN_PACK
        self.body = decoder = stock.model  # Megatron would look for its own layers in a `decoder`.
        decoder.layers = nn.ModuleList(
            _Layer(decoder.layers[number], number, number == self.layers[0], self.config) for number in self.layers
        )
        decoder.config = copy.copy(hf)  # The decoder looks up a layer's type by its place in the list.
        if kinds := getattr(hf, "layer_types", None):
            decoder.config.layer_types = kinds[self.layers.start : self.layers.stop]
        for name, module in list(decoder.named_children()):
            if isinstance(module, nn.Embedding):
                words = share.get(f"model.{name}.weight")
                setattr(decoder, name, EmbeddingShard(module, words[0].start) if words and self.pre_process else None)
        self.head = None
        if self.post_process:
            words = share.get("lm_head.weight") or share["model.embed_tokens.weight"]
            self.head = VocabShard(stock.lm_head, words[0], family_of(hf.model_type).logits(hf))
        else:
            decoder.norm = nn.Identity()

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self._received = tensors[0]

    def forward(
        self, pack: Pack, temperature: float, with_entropy: bool, replay: Replay | None = None, recompute: bool = False
    ) -> Tensor:
        """The last stage gives `[targets, 2]`, log-probability and entropy. The others give their hidden states."""
        received = None if self._received is None else self._received.transpose(0, 1)
        state = PackState(
            pack.lengths, pack.parents, {}, *stripes(), replay=replay, received=received, recompute=recompute
        )
        hidden = self.body(
            input_ids=tensor_parallel.own_tokens(pack.ids[None, :, None])[..., 0] if self.pre_process else None,
            inputs_embeds=received,
            position_ids=state.context.own(state.layout.positions)[None],
            attention_mask=defaultdict(lambda: None),  # For any type of layer: attention reads the pack instead.
            use_cache=False,
            pack=state,
        ).last_hidden_state
        if self.head is None:
            return hidden.transpose(0, 1).contiguous()  # Megatron has the tokens first.
        return self.head.score(hidden[0], pack, temperature, with_entropy)


class _Layer(nn.Module):
    """transformers' decoder layer, with its experts on Megatron's dispatcher, and divided among the ranks."""

    def __init__(self, layer: Any, number: int, is_first: bool, config: TransformerConfig) -> None:
        super().__init__()
        self.layer, self._is_first = layer, is_first
        self._routers: list[ReplayingRouter] = []
        for name, module in list(layer.named_modules()):
            if isinstance(module, RoutedExperts):
                layer.set_submodule(name, DispatchedExperts(module, config))
            elif type(module).__name__.endswith("Router"):
                self._routers.append(ReplayingRouter(module, number, config.num_moe_experts))
                layer.set_submodule(name, self._routers[-1])
        if hasattr(layer, "linear_attn"):
            tensor_parallel.divide_delta_net(layer.linear_attn)
            layer.linear_attn = SampleBySample(layer.linear_attn)
        tensor_parallel.divide_layer(layer)

    def forward(self, hidden: Tensor, *args: Any, pack: PackState, **kwargs: Any) -> Any:
        if self._is_first and pack.received is not None:  # As it came: some decoders scale their input.
            hidden = pack.received

        def run(hidden: Tensor) -> Any:
            for router in self._routers:
                router.replay = pack.replay
            return self.layer(hidden, *args, pack=pack, **kwargs)

        if not (pack.recompute and torch.is_grad_enabled()):
            return run(hidden)
        # A rank whose experts are idle would stop early at another place, and leave the others in a collective.
        return checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False, early_stop=False)


def _megatron_config(hf: Any, routes: RouteFormat, settings: TrainerSettings) -> TransformerConfig:
    """For the schedule, the dispatcher and the gradients. Megatron builds no layer, so it need not know their sizes.

    Nor does it know of context parallelism: each of those ranks has its own targets, as a data-parallel one has.
    """
    return TransformerConfig(
        num_layers=settings.pp,
        hidden_size=hf.hidden_size,
        num_attention_heads=settings.tp,
        add_bias_linear=False,
        params_dtype=hf.dtype,
        pipeline_dtype=hf.dtype,
        calculate_per_token_loss=True,
        variable_seq_lengths=True,
        num_moe_experts=routes.experts or None,
        moe_ffn_hidden_size=settings.etp if routes.experts else None,
        moe_router_topk=routes.top_k or 1,
        moe_router_pre_softmax=True,
        moe_token_dispatcher_type="alltoall",
        tensor_model_parallel_size=settings.tp,
        sequence_parallel=settings.tp > 1,
        pipeline_model_parallel_size=settings.pp,
        expert_model_parallel_size=settings.ep,
        expert_tensor_parallel_size=settings.etp,
    )
