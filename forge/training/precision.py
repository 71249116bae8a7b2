"""Mixed precision on a single rank."""

import copy
import functools
from typing import Any

import torch
from torch.nn import Parameter


class WorkingCopy:
    """A twin of the fp32 model in the compute dtype, whose gradients add up in the fp32 model's.

    On several ranks, FSDP2 does this job.
    """

    def __init__(self, master: Any, dtype: torch.dtype, fp32: set[str]) -> None:
        cast = [p for name, p in master.model.named_parameters() if p.requires_grad and name not in fp32]
        self._pairs = [(p, Parameter(p.detach().to(dtype))) for p in cast]
        # deepcopy takes these as already copied: buffers, and frozen and fp32 parameters, are shared.
        twins = {id(tensor): tensor for tensor in (*master.parameters(), *master.buffers())}
        twins |= {id(parameter): twin for parameter, twin in self._pairs}
        self.module: Any = copy.deepcopy(master, twins)
        for parameter, twin in self._pairs:
            storage = torch.empty_like(parameter)  # reused, since fresh memory costs a fault per page
            twin.register_post_accumulate_grad_hook(functools.partial(_add_gradient, parameter, storage))

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the master weights. Doing so before every pass means that no edit of them is missed."""
        for parameter, twin in self._pairs:
            twin.copy_(parameter)


def _add_gradient(master: Parameter, storage: torch.Tensor, twin: torch.Tensor) -> None:
    assert twin.grad is not None
    master.grad = storage.copy_(twin.grad) if master.grad is None else master.grad.add_(twin.grad)
    twin.grad = None
