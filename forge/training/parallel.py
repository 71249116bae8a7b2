"""Spread a model over ranks: tensor parallelism inside each layer, and FSDP2 across the rest."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import Module, Parameter
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from forge.models.loading import check_tensor_parallel
from forge.training.config import ParallelismConfig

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


def layers_of(module: Module) -> list[Module]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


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
        """Collect one value from each data-parallel rank."""
        values = [value] * self.dp
        if self.dp > 1:
            dist.all_gather_object(values, value, group=self._mesh["dp"].get_group())
        return values

    def first_problem(self, problem: str | None) -> str | None:
        """Share what went wrong, so that all ranks raise or none: the rest would wait in a collective."""
        problems = [problem] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(problems, problem)
        return next(filter(None, problems), None)

    def place(self, root: Any, dtype: torch.dtype, fp32: set[Parameter]) -> None:
        """Cast, shard and move a layer at a time, so that no rank ever holds the whole model in fp32.

        `root.model` is the transformers model. It computes in `dtype`, except for the `fp32` parameters.
        """
        check_tensor_parallel(root.model.config, self.tp, "parallelism.tensor_parallel_degree")
        is_trained = any(parameter.requires_grad for parameter in root.parameters())

        def cast(module: Module) -> None:
            # Unlike `Module.to`, this leaves buffers alone: rotary frequencies need their precision.
            for parameter in module.parameters():
                # FSDP2 keeps a layer's frozen and trained parameters in one dtype.
                is_master = parameter.requires_grad or (is_trained and self.ranks > 1)
                stored = torch.float32 if is_master or parameter in fp32 else dtype
                if parameter.dtype != stored:
                    replacement = Parameter(parameter.detach().to(stored), parameter.requires_grad)
                    torch.utils.swap_tensors(parameter, replacement)

        if self.ranks == 1:
            cast(root.to(self._device))
            return
        if self.tp > 1:
            from transformers.distributed.tensor_parallel import apply_tensor_parallelism

            apply_tensor_parallelism(root.model, self._mesh["tp"], _PLAN)
        # FSDP2 computes a whole layer in one dtype, so every rank keeps these few small parameters whole.
        for parameter in fp32:
            parameter.data = parameter.data.to(self._device)
        # A layer's inputs aren't cast: some families hand it their rotary angles or residual in fp32.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*layers_of(root), root]:
            cast(module)
            fully_shard(module, mesh=self._mesh["dp"], mp_policy=policy, ignored_params=fp32)

    def wrap_layers(self, root: Module) -> None:
        """Apply `compile` and `activation_checkpointing` to each layer."""
        for layer in layers_of(root):
            if self._config.compile:
                layer.forward = torch.compile(layer.forward, dynamic=True)
            if self._config.activation_checkpointing:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def reshard(self, root: Module) -> None:
        """Drop the weights that FSDP2 holds for a backward pass. With none to come, they would go stale."""
        if isinstance(root, FSDPModule):
            root.reshard()

    def finish_gradients(self, parameters: dict[str, Parameter]) -> float:
        """Complete the gradients that each rank has only a part of, and return the global norm."""
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        for name, parameter in parameters.items():
            is_whole = self.ranks > 1 and not isinstance(parameter, DTensor)
            if is_whole and any(self.gather(parameter.grad is not None)):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(parameter.grad.div_(self.ranks))  # the mean, as FSDP2 takes it
            if parameter.grad is None:
                continue
            flat = local(parameter.grad).view(-1)
            if self.tp > 1 and name.endswith(("q_norm.weight", "k_norm.weight")):
                dist.all_reduce(flat, group=self._mesh["tp"].get_group())
            sharded_ways = sum(not p.is_replicate() for p in getattr(parameter.grad, "placements", ()))
            # FSDP2 alone leaves a copy on each tensor-parallel rank.
            copies = self.ranks if is_whole else 1 if sharded_ways > 1 else self.tp
            squares += sum(torch.dot(part, part) for part in flat.split(1 << 20)) / copies
        if self.ranks > 1:
            dist.all_reduce(squares)
        return squares.sqrt().item()
