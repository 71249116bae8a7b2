"""Spread a model over ranks: tensor parallelism inside each layer, and FSDP2 across the rest."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from forge.models.loading import check_tensor_parallel
from forge.training.config import ParallelismConfig
from forge.training.scorer import Scorer

# transformers' own plan also covers the per-head norms, but it sums their accumulated gradient again with
# every micro-batch. `Sharding.finish_gradients` sums it once.
_PLAN = {
    **{f"model.layers.*.self_attn.{name}_proj": "colwise" for name in "qkv"},
    **{f"model.layers.*.mlp.{name}_proj": "colwise" for name in ("gate", "up")},
    "model.layers.*.self_attn.o_proj": "rowwise",
    "model.layers.*.mlp.down_proj": "rowwise",
}


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Sharding:
    """This process's place among the ranks. With one rank, every method is trivial."""

    def __init__(self, ranks: int, config: ParallelismConfig, device: torch.device) -> None:
        self.ranks, self.rank = ranks, dist.get_rank() if ranks > 1 else 0
        self.tp = config.tensor_parallel_degree
        self.dp = ranks // self.tp
        self._config, self._device = config, device
        if ranks > 1:
            self._mesh = init_device_mesh(device.type, (self.dp, self.tp), mesh_dim_names=("dp", "tp"))

    def gather(self, value: Any) -> list[Any]:
        """One value from each data-parallel rank."""
        values = [value] * self.dp
        if self.dp > 1:
            dist.all_gather_object(values, value, group=self._mesh["dp"].get_group())
        return values

    def place(self, scorer: Scorer, trained: torch.dtype, frozen: torch.dtype) -> None:
        """Cast, shard and move a layer at a time, so that no rank ever holds the whole model in fp32."""
        check_tensor_parallel(scorer.model.config, self.tp, "parallelism.tensor_parallel_degree")
        if self.ranks == 1:
            _cast(scorer.to(self._device).parameters(), trained, frozen)
            return
        if self.tp > 1:
            from transformers.distributed.tensor_parallel import apply_tensor_parallelism

            apply_tensor_parallelism(scorer.model, self._mesh["tp"], _PLAN)
        policy = MixedPrecisionPolicy(param_dtype=scorer.dtype, reduce_dtype=torch.float32)
        for module in [*scorer.layers, scorer]:
            _cast(module.parameters(), trained, frozen)
            fully_shard(module, mesh=self._mesh["dp"], mp_policy=policy)

    def wrap_layers(self, scorer: Scorer) -> None:
        for layer in scorer.layers:
            if self._config.compile:
                layer.forward = torch.compile(layer.forward, dynamic=True)
            if self._config.activation_checkpointing:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def finish_gradients(self, gradients: dict[str, Tensor]) -> float:
        """Complete the gradients that each tensor-parallel rank has a part of, and return the global norm."""
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        for name, gradient in gradients.items():
            flat = local(gradient).view(-1)
            if self.tp > 1 and name.endswith(("q_norm.weight", "k_norm.weight")):
                dist.all_reduce(flat, group=self._mesh["tp"].get_group())
            sharded_ways = sum(not p.is_replicate() for p in getattr(gradient, "placements", ()))
            copies = 1 if sharded_ways > 1 else self.tp  # FSDP2 alone leaves one on each tensor-parallel rank
            squares += sum(torch.dot(part, part) for part in flat.split(1 << 20)) / copies
        if self.ranks > 1:
            dist.all_reduce(squares)
        return squares.sqrt().item()


def _cast(parameters: Iterable[torch.nn.Parameter], trained: torch.dtype, frozen: torch.dtype) -> None:
    """Unlike `Module.to`, this leaves buffers alone: rotary frequencies need their precision."""
    for parameter in parameters:
        if parameter.dtype != (dtype := trained if parameter.requires_grad else frozen):
            cast = torch.nn.Parameter(parameter.detach().to(dtype), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, cast)
