"""Any causal model of transformers, through its own forward pass and cache."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from forge.models.loading import named_weights


@dataclass(eq=False)
class _PaddedBatch:
    """Prompts that arrived together, padded on the left. Caches differ too much by model to merge two."""

    tokens: torch.Tensor
    mask: torch.Tensor
    cache: Any = None


Context = tuple[_PaddedBatch, int]


class GeneralRunner:
    """A runner whose contexts are rows of padded batches."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self._device = model.requires_grad_(False).to(device), device
        self._weights = named_weights(model)
        self._accepted = inspect.signature(model.forward).parameters
        config = model.config.get_text_config()
        self.bytes_per_token = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize

    def load(self, name: str, whole: torch.Tensor) -> None:
        self._weights[name].copy_(whole)

    def release_cache(self) -> None:
        """Do nothing: each cache has gone with its contexts."""

    def prefill(self, prompts: list[list[int]], live: list[Context]) -> tuple[torch.Tensor, list[Any]]:
        width = max(map(len, prompts))
        tokens = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=self._device)
        batch = _PaddedBatch(tokens.clamp(min=0), (tokens >= 0).long())
        return self._forward(batch), [(batch, row) for row in range(len(prompts))]

    def decode(self, contexts: list[Context], tokens: list[int]) -> tuple[torch.Tensor, list[Any]]:
        members = defaultdict(list)
        for index, (batch, _) in enumerate(contexts):
            members[batch].append(index)
        logits, extended = {}, {}
        for batch, indices in members.items():
            self._select_rows(batch, [contexts[i][1] for i in indices])
            new = batch.tokens.new_tensor([[tokens[i]] for i in indices])
            batch.tokens = torch.cat([batch.tokens, new], dim=1)
            batch.mask = torch.cat([batch.mask, torch.ones_like(new)], dim=1)
            for row, (index, scores) in enumerate(zip(indices, self._forward(batch), strict=True)):
                logits[index], extended[index] = scores, (batch, row)
        order = range(len(contexts))
        return torch.stack([logits[i] for i in order]), [extended[i] for i in order]

    def _select_rows(self, batch: _PaddedBatch, rows: list[int]) -> None:
        if rows != list(range(len(batch.tokens))):
            index = batch.tokens.new_tensor(rows)
            batch.tokens, batch.mask = batch.tokens[index], batch.mask[index]
            if batch.cache is not None:
                batch.cache.reorder_cache(index)

    def _forward(self, batch: _PaddedBatch) -> torch.Tensor:
        """Return next-token logits. A model that keeps no cache gets the whole sequence each time."""
        unseen = slice(None if batch.cache is None else -1, None)
        inputs = {
            "attention_mask": batch.mask,
            "position_ids": (batch.mask.cumsum(1) - 1).clamp(min=0)[:, unseen],
            "past_key_values": batch.cache,
            "use_cache": True,
            "logits_to_keep": 1,
        }
        output = self.model(
            batch.tokens[:, unseen], **{k: v for k, v in inputs.items() if k in self._accepted}
        )
        batch.cache = output.get("past_key_values")
        return output.logits[:, -1]
