"""Turn logits into tokens. Randomness comes in as numbers, so each completion owns its stream."""

import math
from typing import NamedTuple

import torch

from forge.generation.config import SamplingParams

_BELOW_ONE = 1 - 2**-22  # stays below the total when multiplied by it in fp32


class Draws(NamedTuple):
    """What was drawn from each row of logits."""

    tokens: torch.Tensor
    """[rows, draws]: one for each uniform number. Short rows are padded."""
    logprobs: torch.Tensor
    kept_ids: dict[int, list[int]]
    """For the rows that `top_k` or `top_p` cut off, the tokens that were left."""
    top_logprobs: dict[int, dict[int, float]]
    """For the rows whose parameters ask for them, the likeliest tokens."""


def draw(logits: torch.Tensor, params: list[SamplingParams], uniforms: list[list[float]]) -> Draws:
    """Draw a token from each row of logits for each of that row's uniform numbers."""
    logits = logits.float()
    if any(p.temperature not in (0, 1) for p in params):
        logits = logits / logits.new_tensor([p.temperature or 1 for p in params])[:, None]
    truncated = [row for row, p in enumerate(params) if p.truncates]
    for row in truncated:
        _truncate(logits[row], params[row])

    width = max(map(len, uniforms))
    probabilities = logits.softmax(-1)
    greedy = [not p.temperature for p in params]
    tokens = logits.argmax(-1, keepdim=True).expand(-1, width) if any(greedy) else None
    if not all(greedy):
        # Inverting the cumulative distribution is many times cheaper than torch.multinomial.
        cumulative = probabilities.cumsum(-1)
        points = logits.new_tensor([row + [0] * (width - len(row)) for row in uniforms])
        drawn = torch.searchsorted(cumulative, points.clamp(max=_BELOW_ONE) * cumulative[:, -1:], right=True)
        drawn = drawn.clamp(max=logits.shape[1] - 1)  # NaN sorts past the end
        tokens = drawn if tokens is None else tokens.where(drawn.new_tensor(greedy).bool()[:, None], drawn)
    assert tokens is not None
    logprobs = probabilities.gather(1, tokens).log()
    return Draws(tokens.contiguous(), logprobs, _kept_ids(logits, truncated), _top_logprobs(logits, params))


def _truncate(logits: torch.Tensor, params: SamplingParams) -> None:
    """Apply top-k and then top-p to one row, in place."""
    best, tokens = logits.topk(min(params.top_k, len(logits)) if params.top_k > 0 else len(logits))
    if params.top_p < 1:
        probabilities = best.softmax(0)
        best.masked_fill_(probabilities.cumsum(0) - probabilities >= params.top_p, -torch.inf)
    logits.fill_(-torch.inf).scatter_(0, tokens, best)


def _kept_ids(logits: torch.Tensor, rows: list[int]) -> dict[int, list[int]]:
    if not rows:
        return {}
    kept = logits[rows] > -torch.inf
    ids = kept.nonzero()[:, 1].cpu().split(kept.sum(1).tolist())
    return {row: row_ids.tolist() for row, row_ids in zip(rows, ids, strict=True)}


def _top_logprobs(logits: torch.Tensor, params: list[SamplingParams]) -> dict[int, dict[int, float]]:
    """Each row's likeliest tokens in order, without those that can't be drawn."""
    counts = {row: p.logprobs for row, p in enumerate(params) if p.logprobs}
    if not counts:
        return {}
    best, tokens = logits[list(counts)].log_softmax(-1).topk(max(counts.values()))
    return {
        row: {token: value for token, value in zip(ids[:count], values, strict=False) if value > -math.inf}
        for (row, count), ids, values in zip(counts.items(), tokens.tolist(), best.tolist(), strict=True)
    }
