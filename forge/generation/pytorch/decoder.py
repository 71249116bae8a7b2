"""The fused forward pass for Llama, Qwen2 and Qwen3, over the parameters of transformers' own module."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from forge.generation.protocol import Weights
from forge.generation.pytorch.cache import KVCache, SlotRunner
from forge.generation.pytorch.native import best_ops
from forge.models.attention import AncestorMask, attend
from forge.models.loading import named_weights
from forge.models.tree import PrefixTree
from forge.util.cores import release_free_memory

# The dimension that tensor parallelism splits. Everything else is whole on every rank.
_SPLIT = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}

Linear = tuple[torch.Tensor, torch.Tensor | None]
Attention = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass
class _Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    head_norms: tuple[torch.Tensor, torch.Tensor] | None
    out: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


def fits_decoder(config: Any, ranks: int) -> bool:
    """Whether `Decoder` computes this model: its family, with full attention and fixed rotary frequencies."""
    return (
        config.model_type in ("llama", "qwen2", "qwen3")
        and config.hidden_act == "silu"
        and "sliding_attention" not in (getattr(config, "layer_types", None) or ())
        and config.rope_parameters["rope_type"] in ("default", "linear", "llama3", "yarn")
        and config.num_key_value_heads % ranks == config.intermediate_size % ranks == 0
    )


class Decoder(SlotRunner):
    """A runner that stacks each layer's projections, and does what lies between them in few operations."""

    def __init__(self, model: Any, device: torch.device, process_group: Any, max_cache_bytes: int) -> None:
        self.model, self._device, self._process_group = model.requires_grad_(False), device, process_group
        self._rank = dist.get_rank(process_group) if process_group else 0
        self._ranks = dist.get_world_size(process_group) if process_group else 1
        for name, parameter in model.named_parameters():
            if (dim := _split_dim(name, parameter)) is not None:
                parameter.data = parameter.data.chunk(self._ranks, dim)[self._rank]
        self._layers = [_fuse_layer(layer, device) for layer in model.model.layers]
        model.to(device)
        release_free_memory()  # the projections as they were before fusing
        self._weights = named_weights(model)

        config = model.config
        self._heads = config.num_attention_heads // self._ranks
        self._kv_heads = config.num_key_value_heads // self._ranks
        channels = model.model.layers[0].self_attn.head_dim
        self._ops = best_ops(self._heads, self._kv_heads, channels, config.rms_norm_eps, model.dtype, device)
        shapes = [(self._kv_heads, channels)] * len(self._layers)
        self._cache = KVCache(shapes, model.lm_head.weight, max_cache_bytes)

    def load(self, weights: Weights) -> None:
        for name, weight in self._weights.items():
            if self._ranks == 1 or (dim := _split_dim(name, weight)) is None:
                weight.copy_(weights.tensor(name))
            else:
                size = weight.shape[dim]
                weight.copy_(weights.slice(name, dim, self._rank * size, (self._rank + 1) * size))

    def _prefill(self, tree: PrefixTree, slots: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        mask = AncestorMask(tree.ends, np.array(tree.positions), self._device)

        def attention(qkv: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
            heads = qkv.unflatten(1, (self._heads + 2 * self._kv_heads, -1))
            query, key, value = heads.split([self._heads, self._kv_heads, self._kv_heads], 1)
            return attend(query, key, value, mask).flatten(1).contiguous()

        hidden = self._forward(tree.tokens, self._tensor(tree.positions), slots, attention)
        return self._ops.linear(hidden[last], self.model.lm_head.weight)

    def _decode(self, tokens: list[int], contexts: list[np.ndarray], slots: torch.Tensor) -> torch.Tensor:
        table, lengths = self._table(contexts)
        attention = functools.partial(self._ops.attend, table=table, lengths=lengths)
        return self._ops.linear(
            self._forward(tokens, lengths - 1, slots, attention), self.model.lm_head.weight
        )

    def _forward(
        self, tokens: list[int], positions: torch.Tensor, slots: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        ops, model = self._ops, self.model.model
        x = model.embed_tokens(self._tensor(tokens))
        residual = torch.zeros_like(x, dtype=torch.float32)
        cos, sin = (wave[0] for wave in model.rotary_emb(residual, positions[None]))
        for layer, cache in zip(self._layers, self._cache.layers, strict=True):
            qkv = ops.linear(ops.add_norm(residual, x, layer.attention_norm), *layer.qkv)
            ops.rotate_and_store(qkv, layer.head_norms, cos, sin, cache, slots)
            x = self._project_and_reduce(attention(qkv, cache), *layer.out)
            gate_up = ops.linear(ops.add_norm(residual, x, layer.mlp_norm), *layer.gate_up)
            x = self._project_and_reduce(ops.swiglu(gate_up), *layer.down)
        return ops.add_norm(residual, x, model.norm.weight)

    def _project_and_reduce(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Apply a projection whose input is split over the ranks, and sum their results."""
        x = self._ops.linear(x, weight, bias if self._rank == 0 else None)
        if self._process_group:
            dist.all_reduce(x, group=self._process_group)
        return x


def _split_dim(name: str, weight: torch.Tensor) -> int | None:
    dim = _SPLIT.get(name.split(".")[-2], weight.ndim)
    return dim if dim < weight.ndim else None


def _fuse_layer(layer: Any, device: torch.device) -> _Layer:
    attention, mlp = layer.self_attn, layer.mlp
    head_norms = (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else None
    return _Layer(
        attention_norm=layer.input_layernorm.weight,
        qkv=_fuse(device, attention.q_proj, attention.k_proj, attention.v_proj),
        head_norms=head_norms,
        out=_fuse(device, attention.o_proj),
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=_fuse(device, mlp.gate_proj, mlp.up_proj),
        down=_fuse(device, mlp.down_proj),
    )


def _fuse(device: torch.device, *linears: torch.nn.Linear) -> Linear:
    """Stack projections into one matmul. Their parameters become views of it, so updates repack nothing."""

    def stack(parameters: list[torch.Tensor]) -> torch.Tensor:
        stacked = torch.cat(parameters).to(device)
        for parameter, view in zip(parameters, stacked.split([len(p) for p in parameters]), strict=True):
            parameter.data = view
        return stacked

    biases = [linear.bias for linear in linears if linear.bias is not None]
    return stack([linear.weight for linear in linears]), stack(list(biases)) if biases else None
