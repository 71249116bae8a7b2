"""Mixed precision: what stays in fp32, and a single rank's copy in the compute dtype."""

import copy
import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module, Parameter

from forge.models.files import stored_tensors
from forge.models.loading import load_model, load_skeleton


def load_to_compute_in(dtype: torch.dtype, folder: str, trust_remote_code: bool) -> tuple[Any, set[str]]:
    """Load a model, and name the weights that must stay fp32 when it computes in a lower `dtype`."""
    if dtype == torch.float32:
        # `auto` saves memory, but rounds fp32 tensors in the files to the dtype that the config declares.
        has_fp32 = any(tensor.dtype == "F32" for tensor in stored_tensors(Path(folder)).values())
        return load_model(folder, dtype if has_fp32 else "auto", trust_remote_code), set()
    model = load_model(folder, "auto", trust_remote_code)
    # transformers keeps what a family lists by name, and what it builds in fp32 whatever the dtype.
    patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    built = load_skeleton(folder, trust_remote_code, dtype).state_dict()

    def is_kept(name: str, tensor: torch.Tensor) -> bool:
        actual = built[name] if isinstance(tensor, Parameter) else tensor  # buffers are never cast
        return actual.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)

    return model, {name for name, tensor in model.state_dict(keep_vars=True).items() if is_kept(name, tensor)}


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
