"""Forward passes of a stock transformers model: over a trie, a prefill or a decoding step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.trie import Indices, Trie
from trierl.engine.attention import AttentionSpec, Layout, attention_named, compute_dtype
from trierl.engine.bag_attention import BagLayout
from trierl.engine.cpu_linear import (
    Packed,
    call_adapted,
    call_linear,
    has_bf16,
    large_linears,
    pack_in_bf16,
    plain_adapters,
)
from trierl.engine.draws import Drawn
from trierl.engine.fused_attention import FusedDecodeLayout, FusedTrieLayout, fused_trie_layout
from trierl.engine.graphs import DecodeGraphs
from trierl.engine.hybrid.hooks import StateLayout, StateSpecs, install_hooks, with_states
from trierl.engine.hybrid.layouts import StepLayout, scan_layout
from trierl.engine.image_inputs import with_placeholders
from trierl.engine.kernels import DECODE, TRIE, Kernels
from trierl.engine.kv_cache import KVCache
from trierl.engine.layers import CompiledLayers, calling, decoder_layers, recomputed
from trierl.engine.logprobs import OutputLayer
from trierl.engine.paged_attention import GatherLayout, PrefillLayout, sparse_layout
from trierl.engine.product_attention import ProductLayout, product_layout
from trierl.engine.scheduler import Decode, Prefill
from trierl.engine.trie_attention import trie_layout
from trierl.engine.vision import Vision

COMPILED_LAYOUTS = FusedDecodeLayout, FusedTrieLayout, ProductLayout


class DecodingWeights(NamedTuple):
    """What is made once for many tokens. It is out of date when the model's weights change."""

    head: OutputLayer
    packed: list[Packed]  # copies of linear layers, for a CPU in bf16


def _run_with_adapters(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A layer on a CPU in bf16, with any LoRA adapters added inside their products."""
    adapters = plain_adapters(layer)
    with calling(adapters, lambda number, inputs: call_adapted(adapters[number], inputs)):
        return layer._call_impl(*args, **kwargs)


class ModelRunner:
    """Outside its calls the model is stock. `specs` has an entry for each layer that attends.

    `state_specs` has one for each other layer, in a hybrid model.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        specs: Sequence[AttentionSpec],
        kernels: Kernels,
        state_specs: StateSpecs | None = None,
        vision: Vision | None = None,
    ) -> None:
        self.model, self.specs, self.kernels, self.vision = model, specs, kernels, vision
        self._layers = decoder_layers(model)
        self.state_specs = state_specs or {}
        install_hooks(self._layers[number] for number in self.state_specs)
        self._linears = [large_linears(layer) for layer in self._layers]
        self._compiled = CompiledLayers(kernels)
        self._graphs: DecodeGraphs | None = None

    def forward(
        self,
        tokens: Indices | Tensor,
        positions: Indices | Tensor,  # rotary ones: [nodes], or [axes, nodes]
        layout: Layout,
        kv_caches: Any = None,  # one for each spec
        recompute: bool = False,
        states: StateLayout | None = None,  # this and the next are for a hybrid model
        state_pools: Any = None,  # by layer
        images: dict[str, Any] | None = None,  # the tower's output for the tokens of images
    ) -> Tensor:
        """The last hidden state of each node, [nodes, hidden]."""
        model, device, order = self.model, self.model.device, count()
        dtype, can_compile = compute_dtype(model), isinstance(layout, COMPILED_LAYOUTS)
        is_fp32_cpu = device.type == "cpu" and dtype == torch.float32 and not can_compile

        def call(number: int, *args: Any, **kwargs: Any) -> Any:
            layer, attends = self._layers[number], number not in self.state_specs
            run = layer._call_impl
            if attends:
                kwargs["layout"] = layout
                if kv_caches is not None:
                    kwargs["kv_cache"] = kv_caches[next(order)]
                run = self._compiled.choose(layer, dtype, args, kwargs) if can_compile else run
            if isinstance(layout, ProductLayout) and run == layer._call_impl:
                run = partial(_run_with_adapters, layer)
            if is_fp32_cpu and self._linears[number]:
                run = partial(self._run_on_cpu, number)
            if states and not attends:
                run = partial(with_states, states, state_pools and state_pools[number], run)
            return recomputed(model, run, *args, **kwargs) if recompute else run(*args, **kwargs)

        ids = torch.as_tensor(tokens, device=device)[None]
        reading: AbstractContextManager[Tensor] = nullcontext(ids)
        if self.vision and images:
            reading = with_placeholders(model, self.vision.processor.placeholder_id, ids)
        with attention_named(model, "trie"), calling(self._layers, call), reading as input_ids:
            output = model.base_model(
                input_ids=input_ids,
                # With no mask, GPT-2 looks for padding, which makes the host wait.
                # A hybrid model looks for it in a mask.
                attention_mask=None if states else torch.ones_like(input_ids),
                position_ids=torch.as_tensor(positions, device=device).unsqueeze(-2),
                use_cache=False,
                **({"mm_encoder_outputs": images} if images else {}),
            )
        return output.last_hidden_state.squeeze(0)

    def _run_on_cpu(self, number: int, *args: Any, **kwargs: Any) -> Any:
        linears = self._linears[number]

        def call(index: int, inputs: Tensor) -> Tensor:
            return call_linear(linears[index], inputs, bool(self.state_specs))

        with calling(linears, call):
            return self._layers[number]._call_impl(*args, **kwargs)

    def decoding_weights(self) -> DecodingWeights:
        head = OutputLayer.of(self.model)
        is_plain_cpu = self.model.device.type == "cpu" and DECODE not in self.kernels
        if is_plain_cpu and compute_dtype(self.model) == torch.bfloat16 and has_bf16():
            return DecodingWeights(head.packed(), pack_in_bf16(chain(*self._linears)))
        return DecodingWeights(head._replace(is_hybrid=bool(self.state_specs)), [])

    @contextmanager
    def decoding(self, weights: DecodingWeights) -> Iterator[None]:
        """Forward passes in here multiply by the packed weights."""
        packed = weights.packed

        def call(number: int, inputs: Tensor) -> Tensor:
            return packed[number].product(inputs)

        with attention_named(self.model, "trie"), calling([x.layer for x in packed], call):
            yield

    def recomputing(self) -> AbstractContextManager[None]:
        """Gradient checkpointing for the model's own forward pass."""

        def call(number: int, *args: Any, **kwargs: Any) -> Any:
            return recomputed(self.model, self._layers[number]._call_impl, *args, **kwargs)

        return calling(self._layers, call)

    def _vision_for(self, trie: Trie) -> Vision | None:
        """None if the trie has only text."""
        return self.vision if self.vision and trie.tokens.min() < 0 else None

    @property
    def _attends_by_products(self) -> bool:
        is_plain = all(spec.is_plain for spec in self.specs)
        is_cpu = self.model.device.type == "cpu"
        return is_cpu and is_plain and compute_dtype(self.model) == torch.bfloat16

    def _trie_layout(self, trie: Trie, new: Indices | None = None) -> Layout:
        vision = self._vision_for(trie)
        two_way = vision.two_way(trie) if vision else None
        how = trie, self.specs, compute_dtype(self.model), self.model.device, new
        if TRIE in self.kernels and not two_way:  # the kernel is causal
            return fused_trie_layout(*how)
        if self._attends_by_products:
            return product_layout(trie, self.specs, new, two_way)
        return trie_layout(*how, two_way)

    def _forward_nodes(self, trie: Trie, new: Indices, layout: Layout, **how: Any) -> Tensor:
        vision = self._vision_for(trie)
        positions = vision.rotary_positions(trie) if vision else trie.positions
        images = vision.encoder_outputs(trie, new) if vision else None
        return self.forward(trie.tokens[new], positions[..., new], layout, images=images, **how)

    def run_trie(
        self, trie: Trie, recompute: bool = False, keep_cache: bool = False
    ) -> tuple[Tensor, KVCache | None]:
        """Each node's last hidden state, and if asked for, a cache with node i in slot i + 1."""
        nodes = np.arange(len(trie))
        if not keep_cache:
            layout = self._trie_layout(trie)
            states = scan_layout(trie, self.model.device) if self.state_specs else None
            hidden = self._forward_nodes(trie, nodes, layout, recompute=recompute, states=states)
            return hidden, None
        cache = KVCache()
        cache.grow(len(trie), self.specs, compute_dtype(self.model), self.model.device)
        return self.prefill(Prefill([], trie, nodes + 1, nodes), cache), cache

    def prefill(self, batch: Prefill, kv_cache: KVCache) -> Tensor:
        """Run the new nodes, and store their keys and values. Returns their hidden states."""
        trie, new = batch.trie, batch.new
        slots, has_cached = (
            torch.as_tensor(batch.slots, device=self.model.device),
            len(new) < len(trie),
        )
        layout = PrefillLayout(
            self._trie_layout(trie, new if has_cached else None),
            slots[new] if has_cached else slots,
            slots if has_cached else None,
        )
        states = None
        if self.state_specs:
            states = scan_layout(trie, self.model.device, new, batch.states)
        caches = {"kv_caches": kv_cache.layers, "state_pools": kv_cache.state_pools}
        return self._forward_nodes(trie, new, layout, states=states, **caches)

    def _forward_on(self, kv_cache: KVCache) -> Callable[..., Tensor]:
        return partial(self.forward, state_pools=kv_cache.state_pools)

    def prepare_decoding(self, rows: int, width: int, kv_cache: KVCache) -> None:
        """Point fused decoding at this cache, with the largest block table to come."""
        if DECODE in self.kernels:
            self._graphs = self._graphs or DecodeGraphs(self.kernels, self.model.device)
            weights = [weight.data_ptr() for weight in self.model.parameters()]
            self._graphs.prepare(rows, width, kv_cache, weights, compute_dtype(self.model))

    def drawing_decoder(
        self, batch: Decode, kv_cache: KVCache, head: OutputLayer, temperature: float
    ) -> Callable[[Tensor, Tensor | None], Drawn]:
        """With fused kernels: a function from each row's token and uniform number to its next."""
        graphs = self._graphs
        assert graphs
        graphs.load(batch)
        return lambda tokens, uniforms: graphs.step_and_draw(
            self._forward_on(kv_cache), tokens, head, temperature, uniforms
        )

    def decoder(self, batch: Decode, kv_cache: KVCache) -> Callable[[Tensor], Tensor]:
        """A function from each row's next token to its hidden state, to call for each step."""
        device, dtype, offsets = self.model.device, kv_cache.layers[0].keys.dtype, count()
        forward = self._forward_on(kv_cache)
        if graphs := self._graphs:
            graphs.load(batch)
            return lambda tokens: graphs.step(forward, tokens, dtype)
        table, start, shifts = (
            torch.as_tensor(x, device=device)
            for x in (batch.block_table, batch.positions, batch.rotary_shifts)
        )

        state_slots = None
        if batch.state_slots is not None:
            state_slots = torch.as_tensor(batch.state_slots, device=device)

        def step(tokens: Tensor) -> Tensor:
            positions, states = start + (offset := next(offsets)), None
            if state_slots is not None:
                sources, targets = state_slots
                states = StepLayout(targets if offset else sources, targets)
            layout: Layout
            if self._attends_by_products:
                layout = BagLayout(batch.block_table, positions.numpy())
            elif device.type == "cpu" and dtype == torch.float32:
                slots = kv_cache.blocks.slots
                layout = sparse_layout(batch.block_table, positions.numpy(), self.specs, slots)
            else:
                layout = GatherLayout(table, positions)
            return forward(tokens, positions + shifts, layout, kv_cache.layers, states=states)

        return step
