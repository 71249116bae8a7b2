"""Mixed precision: what stays in fp32, and a single rank's copy in the compute dtype."""

import copy
import functools
import re
from typing import Any

import torch
from torch.nn import Module, Parameter


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Name the weights of a freshly loaded model that transformers keeps in fp32 when it runs in `dtype`."""
    patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    loaded_lower = model.config.dtype in (torch.bfloat16, torch.float16)

    def is_kept(name: str, tensor: torch.Tensor) -> bool:
        if any(re.search(pattern, name) for pattern in patterns):
            return tensor.is_floating_point()
        # Whatever was loaded in fp32 among lower precision is fp32 by the model's own definition.
        return tensor.dtype == torch.float32 and (loaded_lower or not isinstance(tensor, Parameter))

    return {name for name, tensor in model.state_dict(keep_vars=True).items() if is_kept(name, tensor)}


class WorkingCopy:
    """A twin of the fp32 model in the compute dtype, whose gradients add up in the fp32 model's.

    On several ranks, FSDP2 does this job.
    """

    def __init__(self, master: Module, dtype: torch.dtype, fp32: set[Parameter]) -> None:
        cast = [p for p in master.parameters() if p.requires_grad and p not in fp32]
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
