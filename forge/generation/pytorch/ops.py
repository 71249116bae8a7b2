"""The decoder's operations in plain torch. They run on any device, and define what `native` must compute."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_GATHERED_BYTES = 1 << 28  # the most keys and values that attention copies out of the cache at a time


@dataclass
class TorchOps:
    heads: int
    kv_heads: int
    channels: int
    eps: float

    def add_norm(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Add x to the fp32 residual in place, and return the sum's RMS norm."""
        return self._norm(residual.add_(x), weight).to(x.dtype)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

    def rotate_and_store(
        self,
        qkv: Tensor,
        norms: tuple[Tensor, Tensor] | None,
        cos: Tensor,
        sin: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> None:
        """Normalise and rotate queries and keys in place, and write keys and values to their slots."""
        heads = qkv.unflatten(1, (-1, self.channels))
        query, key, _ = heads.split([self.heads, self.kv_heads, self.kv_heads], dim=1)
        for index, target in enumerate((query, key)):
            x = self._norm(target.float(), norms[index]) if norms else target.float()
            low, high = x.chunk(2, dim=-1)
            target.copy_(x * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None])
        cache[slots] = heads[:, self.heads :].unflatten(1, (2, self.kv_heads))

    def attend(
        self,
        query: Tensor,
        cache: Tensor,
        table: Tensor,
        lengths: Tensor,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend from row i of `query`, whose first columns are its heads, to `table[i, : lengths[i]]`.

        `softcap` bounds the scores. `sinks` has a score for each head that takes a share, and adds nothing.
        """
        query = query[:, : self.heads * self.channels].unflatten(1, (self.kv_heads, -1, self.channels))
        visible = (torch.arange(table.shape[1], device=table.device) < lengths[:, None])[:, None, None]
        rows = max(1, _GATHERED_BYTES // (table.shape[1] * cache[0].nbytes))
        outputs = []
        for queries, slots, mask in zip(
            query.split(rows), table.split(rows), visible.split(rows), strict=True
        ):
            key, value = (
                cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).permute(2, 0, 3, 1, 4)
            )
            if not softcap and sinks is None:
                outputs.append(
                    functional.scaled_dot_product_attention(queries, key, value, mask, scale=scale)
                )
                continue
            scores = (queries @ key.mT).float() * (scale or self.channels**-0.5)
            scores = (softcap * (scores / softcap).tanh() if softcap else scores).where(mask, -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.view(self.kv_heads, -1, 1).float())
            outputs.append((scores - total).exp().to(value.dtype) @ value)
        return torch.cat(outputs).flatten(1)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, eps=self.eps) * weight
