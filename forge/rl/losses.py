"""Policy-gradient losses. Each is a term per token and a way to average those terms over the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from forge.errors import TrainingError
from forge.rl.config import LossConfig
from forge.util.imports import import_object

__all__ = ["StepTotals", "TokenBatch"]

_MAX_EXPONENT = 20.0  # keeps exp() and its gradient finite in fp32


@dataclass
class TokenBatch:
    """One micro-batch: B sequences, padded to T completion tokens."""

    logprobs: Tensor
    """[B, T] under the weights being trained; carries the gradient."""
    sampler_logprobs: Tensor
    """[B, T] under the distribution that the tokens were drawn from."""
    ref_logprobs: Tensor | None
    """[B, T] under the reference model, when `beta` is above 0."""
    advantages: Tensor
    """[B]"""
    mask: Tensor
    """[B, T], True where the model chose the token."""


@dataclass
class StepTotals:
    """The whole step, over all ranks. Dividing by these makes the losses of micro-batches add up."""

    sequences: int
    tokens: int
    max_tokens: int
    """The most tokens that one sample was allowed."""


class Bounds(NamedTuple):
    """Limits on the importance ratio."""

    low: float
    high: float
    cap: float


# Terms: each returns the [B, T] losses, and where a bound took effect.


def token_surrogate(batch: TokenBatch, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate, with one ratio per token."""
    return _surrogate(batch.logprobs - batch.sampler_logprobs, batch.advantages, bounds)


def sequence_surrogate(batch: TokenBatch, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """The same with one ratio per sequence: the geometric mean of its tokens' ratios."""
    log_ratio = (batch.logprobs - batch.sampler_logprobs).sum(1, keepdim=True) / _lengths(batch.mask)
    return _surrogate(log_ratio.expand_as(batch.logprobs), batch.advantages, bounds)


def weighted_reinforce(batch: TokenBatch, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """REINFORCE with the clipped ratio as a constant weight, so that no token loses its gradient."""
    ratio = (batch.logprobs.detach() - batch.sampler_logprobs).exp()
    weight = ratio.clamp(bounds.low, min(bounds.high, bounds.cap))
    return -weight * batch.advantages[:, None] * batch.logprobs, weight != ratio


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """An unbiased, never negative estimate of KL(policy || reference), per token."""
    log_ratio = (ref_logprobs - logprobs).clamp(max=_MAX_EXPONENT)
    return log_ratio.expm1() - log_ratio


def _surrogate(log_ratio: Tensor, advantages: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    excess = (log_ratio.detach() - math.log(bounds.cap)).clamp(min=0)
    ratio = (log_ratio - excess).exp()  # at most the cap, and still with a gradient
    free = -ratio * advantages[:, None]
    bounded = -ratio.clamp(bounds.low, bounds.high) * advantages[:, None]
    clipped = bounded > free
    return torch.where(clipped, bounded, free), clipped


def _lengths(mask: Tensor) -> Tensor:
    return mask.sum(1, keepdim=True).clamp(min=1)


# Averages: each takes [B, T] losses that are 0 where masked, and returns this micro-batch's share.


def mean_of_sequence_means(losses: Tensor, mask: Tensor, totals: StepTotals) -> Tensor:
    return (losses / _lengths(mask)).sum() / max(totals.sequences, 1)


def mean_of_sequence_sums(losses: Tensor, mask: Tensor, totals: StepTotals) -> Tensor:
    return losses.sum() / max(totals.sequences, 1)


def mean_over_tokens(losses: Tensor, mask: Tensor, totals: StepTotals) -> Tensor:
    return losses.sum() / max(totals.tokens, 1)


def mean_over_budget(losses: Tensor, mask: Tensor, totals: StepTotals) -> Tensor:
    return losses.sum() / max(totals.sequences * totals.max_tokens, 1)


_LOSSES = {
    "grpo": (token_surrogate, mean_of_sequence_means),
    "dr_grpo": (token_surrogate, mean_over_budget),
    "dapo": (token_surrogate, mean_over_tokens),
    "gspo": (sequence_surrogate, mean_of_sequence_means),
    "cispo": (weighted_reinforce, mean_over_tokens),
    "rloo": (weighted_reinforce, mean_of_sequence_sums),
}


class Objective:
    """The configured loss plus its KL penalty."""

    def __init__(self, config: LossConfig) -> None:
        self.config = config
        self._custom: Callable[[TokenBatch, StepTotals], Tensor] | None = (
            None if config.name in _LOSSES else import_object(config.name)
        )
        self._bounds = Bounds(
            low=1 - (config.defaults.clip_low if config.clip_low is None else config.clip_low),
            high=1 + (config.defaults.clip_high if config.clip_high is None else config.clip_high),
            cap=config.importance_cap or math.exp(_MAX_EXPONENT),
        )

    @property
    def skips_zero_advantage(self) -> bool:
        """Whether a sequence with advantage 0 has no gradient. It still counts in `StepTotals`."""
        return self._custom is None and self.config.beta == 0

    def __call__(self, batch: TokenBatch, totals: StepTotals) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's share of the step's loss, and the sums of `clipped` and `kl` over its tokens."""
        batch = _without_padding(batch)
        clipped = kl = torch.zeros_like(batch.logprobs)
        if self._custom is None:
            term, average = _LOSSES[self.config.name]
            losses, clipped = term(batch, self._bounds)
            loss = average(losses * batch.mask, batch.mask, totals)
        else:
            loss, average = self._custom(batch, totals), mean_over_tokens
            is_scalar = isinstance(loss, Tensor) and not loss.ndim
            if not is_scalar or loss.requires_grad != batch.logprobs.requires_grad:
                raise TrainingError(
                    f"{self.config.name} must return a scalar tensor made from batch.logprobs."
                )
        if batch.ref_logprobs is not None:
            kl = kl_estimate(batch.logprobs, batch.ref_logprobs)
        elif self.config.beta:
            raise TrainingError(
                "beta is above 0, but the episodes have no ref_logprobs. Add them, or set it to 0."
            )
        if self.config.beta:
            loss = loss + self.config.beta * average(kl, batch.mask, totals)
        return loss, {"clipped": (clipped * batch.mask).sum().float(), "kl": kl.detach().sum()}


def _without_padding(batch: TokenBatch) -> TokenBatch:
    """Zero what is masked before any arithmetic: an inf there would turn the gradient into NaN."""

    def clean(values: Tensor) -> Tensor:
        return torch.where(batch.mask, values, 0.0)

    reference = None if batch.ref_logprobs is None else clean(batch.ref_logprobs.detach())
    sampler = clean(batch.sampler_logprobs.detach())
    return TokenBatch(clean(batch.logprobs), sampler, reference, batch.advantages, batch.mask)
