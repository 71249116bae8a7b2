"""The tuned forward pass for Llama, Qwen2 and Qwen3, over the parameters of transformers' own module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from forge.generation.pytorch.cache import KVCache
from forge.generation.pytorch.native import best_ops
from forge.models.loading import named_weights
from forge.models.tree import PrefixTree, TreeAttention
from forge.util.cores import release_free_memory

# The dimension that tensor parallelism splits. Everything else is whole on every rank.
_SPLIT = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}

Linear = tuple[torch.Tensor, torch.Tensor | None]
Attend = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass
class _Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    head_norms: tuple[torch.Tensor, torch.Tensor] | None
    out: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


class Decoder:
    """A runner whose contexts are arrays of cache slots."""

    def __init__(self, model: Any, device: torch.device, process_group: Any) -> None:
        self.model, self._device, self._process_group = model.requires_grad_(False), device, process_group
        self._rank = dist.get_rank(process_group) if process_group else 0
        self._ranks = dist.get_world_size(process_group) if process_group else 1
        for name, parameter in model.named_parameters():
            parameter.data = self._shard(name, parameter.data)
        self._layers = [_fuse_layer(layer, device) for layer in model.model.layers]
        model.to(device)
        release_free_memory()  # the projections as they were before fusing
        self._weights = named_weights(model)

        config = model.config
        self._heads = config.num_attention_heads // self._ranks
        self._kv_heads = config.num_key_value_heads // self._ranks
        channels = model.model.layers[0].self_attn.head_dim
        self._ops = best_ops(self._heads, self._kv_heads, channels, config.rms_norm_eps, model.dtype, device)
        self._cache = KVCache(len(self._layers), self._kv_heads, channels, like=model.lm_head.weight)
        self.bytes_per_token = self._cache.bytes_per_token

    def load(self, name: str, whole: torch.Tensor) -> None:
        self._weights[name].copy_(self._shard(name, whole))

    def release_cache(self) -> None:
        if self._cache.capacity:
            self._cache.clear()
            release_free_memory()

    def prefill(self, prompts: list[list[int]], live: list[np.ndarray]) -> tuple[torch.Tensor, list[Any]]:
        tree = PrefixTree(prompts)
        slots = self._cache.allocate(len(tree.tokens), live)
        attention = TreeAttention(tree, self._heads // self._kv_heads, self.model.dtype, self._device)

        def attend(qkv: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
            heads = qkv.unflatten(1, (self._heads + 2 * self._kv_heads, -1))
            return attention(*heads.split([self._heads, self._kv_heads, self._kv_heads], 1)).flatten(1)

        hidden = self._forward(tree.tokens, tree.positions, slots, attend)
        last = hidden[[int(path[-1]) for path in tree.paths]]
        return self._ops.linear(last, self.model.lm_head.weight), [slots[path] for path in tree.paths]

    def decode(self, contexts: list[np.ndarray], tokens: list[int]) -> tuple[torch.Tensor, list[Any]]:
        slots = self._cache.allocate(len(tokens), contexts)
        positions = [len(context) for context in contexts]
        # Padding repeats a row's own slot: another's could hold NaN, which no mask hides.
        table = np.repeat(slots[:, None], max(positions) + 1, axis=1)
        for row, context in zip(table, contexts, strict=True):
            row[: len(context)] = context
        attend = self._ops.attention(self._tensor(table), self._tensor(positions) + 1)
        hidden = self._forward(tokens, positions, slots, attend)
        extended = [row[: position + 1] for row, position in zip(table, positions, strict=True)]
        return self._ops.linear(hidden, self.model.lm_head.weight), extended

    def _forward(self, tokens: list[int], positions: list[int], slots: Any, attend: Attend) -> torch.Tensor:
        ops, model, slots = self._ops, self.model.model, self._tensor(slots)
        x = model.embed_tokens(self._tensor(tokens))
        residual = torch.zeros_like(x, dtype=torch.float32)
        cos, sin = (wave[0] for wave in model.rotary_emb(residual, self._tensor(positions)[None]))
        for layer, cache in zip(self._layers, self._cache.layers, strict=True):
            qkv = ops.linear(ops.add_norm(residual, x, layer.attention_norm), *layer.qkv)
            ops.rotate_and_store(qkv, layer.head_norms, cos, sin, cache, slots)
            x = self._project_and_reduce(attend(qkv, cache), *layer.out)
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

    def _shard(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        dim = _SPLIT.get(name.split(".")[-2], whole.ndim)
        return whole.chunk(self._ranks, dim)[self._rank] if dim < whole.ndim else whole

    def _tensor(self, integers: Any) -> torch.Tensor:
        return torch.as_tensor(integers, dtype=torch.int64, device=self._device)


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
