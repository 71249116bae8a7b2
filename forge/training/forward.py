"""The forward pass: cut episodes into micro-batches, and compute their tokens' log-probabilities."""

import heapq
import math
import types
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from forge.errors import ActorBrokenError, DataError
from forge.models.loading import compute_dtype, supports_prefix_tree
from forge.models.resolve import resolve_model
from forge.models.tree import PrefixTree, TreeAttention, shared_length
from forge.training.checks import check_episode
from forge.training.config import ModelConfig
from forge.training.head import head_logprobs
from forge.training.parallel import Sharding, layers_of
from forge.training.precision import load_to_compute_in
from forge.types import Episode
from forge.util.cores import CoreShare

_PAD_TO = 32  # matmul kernels are generated per shape, so few shapes are better
_FILLER = Episode(prompt_ids=[0], token_ids=[0], logprobs=None, advantage=0.0)


def input_ids(episode: Episode) -> list[int]:
    """The tokens that the model reads. The last one predicts nothing, so it is left out."""
    return episode.prompt_ids + episode.token_ids[:-1]


def loss_mask(episode: Episode) -> list[bool]:
    return episode.loss_mask or [True] * len(episode.token_ids)


def token_count(episode: Episode) -> int:
    """An episode's length. A malformed one counts as 0, and is named by the rank that gets it."""
    fields = (getattr(episode, name, None) for name in ("prompt_ids", "token_ids"))
    return sum(len(ids) for ids in fields if isinstance(ids, list))


def pack(episodes: list[Episode], budget: int, as_tree: bool) -> Iterator[list[int]]:
    """Yield the indices of episodes that fit the budget together, as a prefix tree or as padded rows.

    A pair is never parted. An episode or a pair that is longer than the budget goes alone.
    """
    inputs = [input_ids(episode) for episode in episodes]
    units = defaultdict(list)
    for index in sorted(range(len(inputs)), key=inputs.__getitem__):
        pair = episodes[index].pair
        units[("alone", index) if pair is None else ("pair", pair)].append(index)

    def grown(size: int, batch: list[int], unit: list[int]) -> int:
        if not as_tree:
            width = max(size // max(len(batch), 1), *(len(inputs[index]) for index in unit))
            return width * (len(batch) + len(unit))
        previous = inputs[batch[-1]] if batch else []
        for index in unit:
            size += len(inputs[index]) - shared_length(previous, inputs[index])
            previous = inputs[index]
        return size

    batch: list[int] = []
    size = 0
    for unit in units.values():
        size = grown(size, batch, unit)
        if batch and size > budget:
            yield batch
            batch, size = [], grown(0, [], unit)
        batch += unit
    if batch:
        yield batch


class Logprobs(NamedTuple):
    """What the model says of a micro-batch's tokens. Each is [episode, token], and 0 where masked."""

    full: Tensor
    kept: Tensor
    """Renormalised over the tokens that the sampler chose among."""
    entropy: Tensor
    top: Tensor
    """Those of the sampler's likeliest tokens, along a third dimension."""


class MicroBatch:
    """Some episodes, and the targets whose log-probabilities are wanted at their trained positions.

    The targets are the sampled tokens, then those that the sampler kept, then its `top` likeliest ones.
    """

    def __init__(
        self, episodes: list[Episode], device: torch.device, kept: bool = False, top: int = 0
    ) -> None:
        self.episodes, self.device = episodes, device
        self.mask = self.padded([loss_mask(episode) for episode in episodes], torch.bool)
        tokens = self.padded([episode.token_ids for episode in episodes], torch.int64)[self.mask]
        each = torch.arange(len(tokens), device=device)
        kept_ids = self._trained("kept_ids") if kept and any(e.kept_ids for e in episodes) else []
        self._kept_at = each[: len(kept_ids)].repeat_interleave(each.new_tensor(list(map(len, kept_ids))))
        top_ids, sampler_top = self._likeliest(top)
        self.sampler_top_logprobs = self._unflatten(sampler_top.view(len(tokens), top), -math.inf)
        self.targets = torch.cat([tokens, tokens.new_tensor(list(chain.from_iterable(kept_ids))), top_ids])
        self.positions = torch.cat([each, self._kept_at, each.repeat_interleave(top)])
        """For each target, its place among the trained tokens."""
        temperatures = self.padded([[episode.temperature or 1.0] for episode in episodes])  # 0 is greedy
        self.temperatures = temperatures.expand(self.mask.shape)[self.mask][self.positions]

    def padded(self, rows: list[list[Any]], dtype: torch.dtype = torch.float32) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=dtype, device=self.device)

    def arrange(self, logprobs: Tensor, entropy: Tensor) -> Logprobs:
        """Lay the targets' values out by episode and token."""
        count, top = int(self.mask.sum()), self.sampler_top_logprobs.shape[2]
        full, others, likeliest = logprobs.split([count, len(self._kept_at), count * top])
        kept = full - _logsumexp_at(self._kept_at, others, count) if len(others) else full
        return Logprobs(*map(self._unflatten, (full, kept, entropy[:count], likeliest.view(count, top))))

    def _trained(self, field: str) -> list[Any]:
        """A per-token field's values at the trained positions; empty ones where an episode lacks it."""
        rows = (compress(getattr(e, field) or [()] * len(e.token_ids), loss_mask(e)) for e in self.episodes)
        return list(chain.from_iterable(rows))

    def _likeliest(self, count: int) -> tuple[Tensor, Tensor]:
        """The ids and log-probabilities of the sampler's `count` likeliest tokens at each position, flat."""
        items: list[tuple[int, float]] = []
        for top in self._trained("top_logprobs") if count else ():
            items += heapq.nlargest(count, top.items(), key=lambda item: item[1])
            items += [(0, -math.inf)] * (count - len(top))
        ids = torch.tensor([token for token, _ in items], dtype=torch.int64, device=self.device)
        return ids, ids.new_tensor([logprob for _, logprob in items], dtype=torch.float32)

    def _unflatten(self, values: Tensor, fill: float = 0.0) -> Tensor:
        return values.new_full((*self.mask.shape, *values.shape[1:]), fill).index_put((self.mask,), values)


def _logsumexp_at(positions: Tensor, values: Tensor, size: int) -> Tensor:
    """The log of each position's total probability; 0 for one that has no values, since it kept all."""
    peak = values.new_zeros(size).scatter_reduce(0, positions, values.detach(), "amax", include_self=False)
    total = values.new_zeros(size).index_add(0, positions, (values - peak[positions]).exp())
    return peak + total.where(total != 0, 1.0).log()


class LogprobModel(torch.nn.Module):
    """A language model that returns, for each of a micro-batch's targets, its log-probability and entropy.

    It is a module so that FSDP2 gathers the output head for the whole of `forward`.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        self.uses_tree = supports_prefix_tree(model.config)
        if self.uses_tree:
            model.set_attn_implementation("forge_tree")
            for layer in model.model.layers:
                layer.mlp.forward = types.MethodType(_recomputing_mlp, layer.mlp)

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        hidden, weight, rows = self._run_tree(batch) if self.uses_tree else self._run_padded(batch)
        return head_logprobs(hidden, weight, rows[batch.positions], batch.targets, batch.temperatures)

    def _run_tree(self, batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden states, the head's weight, and the state that predicts each trained token."""
        tree = PrefixTree([input_ids(episode) for episode in batch.episodes], _PAD_TO)
        config = self.model.config
        queries_per_key = config.num_attention_heads // config.num_key_value_heads
        hidden = self.model.model(
            input_ids=batch.targets.new_tensor([tree.tokens]),
            position_ids=batch.targets.new_tensor([tree.positions]),
            attention_mask=batch.mask.new_ones(1, 1, 1, 1),  # given a 4-D one, transformers builds none
            use_cache=False,
            tree_attention=TreeAttention(tree, queries_per_key, self.dtype, batch.device),
        ).last_hidden_state[0]
        nodes = [path[len(e.prompt_ids) - 1 :] for path, e in zip(tree.paths, batch.episodes, strict=True)]
        trained = [n[np.array(loss_mask(e), bool)] for n, e in zip(nodes, batch.episodes, strict=True)]
        return hidden, self.model.lm_head.weight, batch.targets.new_tensor(np.concatenate(trained))

    def _run_padded(self, batch: MicroBatch) -> tuple[Tensor, None, Tensor]:
        """Run any model, its own head included. Padding goes on the right, where attention never looks."""
        tokens = batch.padded([input_ids(episode) for episode in batch.episodes], torch.int64)
        logits = self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        row, offset = batch.mask.nonzero(as_tuple=True)
        starts = tokens.new_tensor([len(episode.prompt_ids) - 1 for episode in batch.episodes])
        return logits.flatten(0, 1), None, row * tokens.shape[1] + starts[row] + offset


def _recomputing_mlp(mlp: Any, x: Tensor) -> Tensor:
    """Run a gated MLP without keeping its activation, which is a quarter of a layer's and cheap to redo."""

    def activate(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    return checkpoint(
        activate, mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False, preserve_rng_state=False
    )


@torch.compiler.disable
def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    tree_attention: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend along the tree. Without one this is plain attention, so users can still call the model."""
    if tree_attention is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)
    return tree_attention(*(x.squeeze(0).transpose(0, 1) for x in (query, key, value)))[None], None


AttentionInterface.register("forge_tree", _attend)
AttentionMaskInterface.register("forge_tree", AttentionMaskInterface()["sdpa"])


class ForwardEngine:
    """A model on its ranks. By itself it is the reference model; the training engine builds on it."""

    def __init__(self, config: ModelConfig, source: str, ranks: int, device: torch.device) -> None:
        """With several ranks, torch.distributed's default group must span them."""
        self.folder, self.device = resolve_model(source, trust_remote_code=config.trust_remote_code), device
        self.dtype = compute_dtype(config.dtype, device)
        self.model, self.fp32_weights = load_to_compute_in(self.dtype, self.folder, config.trust_remote_code)
        self.sharding = Sharding(ranks, config.parallelism, device)
        self._budget = config.micro_batch_tokens
        self._cores = CoreShare()
        fp32 = {p for name, p in self.model.named_parameters() if name in self.fp32_weights}
        self._module = self._place(LogprobModel(self.model, self.dtype), fp32)
        self.sharding.wrap_layers(self._module)
        for layer in layers_of(self._module)[::4]:
            layer.register_forward_hook(self._rebalance_cores)

    @torch.no_grad()
    def logprobs(self, episodes: list[Episode]) -> list[list[float]]:
        """Return each token's log-probability over the whole vocabulary, and 0 where it is masked."""
        with self._checking():
            self._check(episodes)
        results: list[list[float]] = [[] for _ in episodes]
        with self._computing():
            for indices, batch in self._micro_batches(episodes):
                rows = batch.arrange(*self._module(batch)).full.tolist()
                for index, row in zip(indices, rows, strict=False):
                    results[index] = row[: len(episodes[index].token_ids)]
        return results

    def _place(self, module: LogprobModel, fp32: set[torch.nn.Parameter]) -> LogprobModel:
        """Put the model on its ranks, and return the module that computes with it."""
        self.sharding.place(module.requires_grad_(False), self.dtype, fp32)
        return module

    def _check(self, episodes: list[Episode]) -> None:
        model_config = self.model.config.get_text_config()
        for episode in episodes:
            check_episode(episode, model_config)

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """Raise on every rank what one of them finds wrong with its episodes."""
        problem = None
        try:
            yield
        except (TypeError, ValueError, RuntimeError) as error:
            problem = str(error) if isinstance(error, DataError) else f"An episode is malformed: {error!r}"
        if problem := self.sharding.first_problem(problem):
            raise DataError(problem)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Frame a pass over micro-batches."""
        try:
            with self._cores.busy():
                yield
        except Exception as error:
            if self.sharding.ranks > 1:
                raise ActorBrokenError(f"left its other ranks waiting in a pass, with {error!r}") from error
            raise
        self.sharding.reshard(self._module)

    def _micro_batches(
        self, episodes: list[Episode], kept: bool = False, top: int = 0
    ) -> Iterator[tuple[list[int], MicroBatch]]:
        """Yield as many micro-batches as every other rank, ending on fillers that have no indices."""
        batches = list(pack(episodes, self._budget, self._module.uses_tree))
        batches += [[]] * (max(self.sharding.gather(len(batches))) - len(batches))
        for indices in batches:
            if indices:
                yield indices, MicroBatch([episodes[index] for index in indices], self.device, kept, top)
            else:
                yield indices, MicroBatch([_FILLER], self.device)

    def _rebalance_cores(self, layer: Any, inputs: Any, output: Any) -> None:
        self._cores.rebalance()
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(lambda _: self._cores.rebalance())
