"""What a generator asks of an engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from forge.errors import WeightsError
from forge.generation.config import SamplingParams


@dataclass
class Request:
    prompt_ids: list[int]
    params: SamplingParams
    """Complete: it has a seed, all stop ids, and a `max_tokens` that fits the context."""


@dataclass
class Sample:
    token_ids: list[int]
    logprobs: list[float]
    versions: list[int | None]
    stop_reason: str


class Weights(Protocol):
    """Whole tensors under transformers' names. It pickles small, for workers on the same host."""

    def tensor(self, name: str) -> torch.Tensor: ...


class Engine(Protocol):
    """One per rank. Every rank gets every call; `load` and `inspect` come one at a time."""

    @property
    def version(self) -> int | None: ...

    async def generate(self, key: str, requests: list[Request]) -> list[list[Sample]]:
        """The requests enter together and in order. `key` names the call on all ranks. Cancelling aborts."""

    async def load(self, weights: Weights, version: int, drain: bool) -> None:
        """Swap the weights between two steps; with `drain`, only once running requests have finished."""

    async def inspect(self, function: Callable[[torch.nn.Module, dict[str, Any]], Any]) -> Any:
        """Return `function(model, notes)` for this rank's live model. `notes` lasts from call to call."""

    async def close(self) -> None: ...


def with_version(versions: list[int | None], version: int | None) -> list[int | None]:
    """A sample's versions, once `version` has added a token to it."""
    return versions if versions[-1:] == [version] else [*versions, version]


def half_loaded(version: int) -> WeightsError:
    """What an engine raises instead of sampling from a mixture of two versions."""
    return WeightsError(f"Loading version {version} failed part way. Update the weights again.")
