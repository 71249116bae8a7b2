"""A model on its ranks, run over episodes a micro-batch at a time. Alone, it is the reference model."""

from collections.abc import Iterator
from typing import Any

import torch

from forge.models.loading import compute_dtype, load_model
from forge.training.batching import check_episode, micro_batches
from forge.training.config import ModelConfig
from forge.training.parallel import Sharding
from forge.training.scorer import Scorer
from forge.types import Episode
from forge.util.cores import CoreShare
from forge.util.hub import resolve_model

_FILLER = Episode(prompt_ids=[0], token_ids=[0], logprobs=None, advantage=0.0)


class ForwardEngine:
    def __init__(self, config: ModelConfig, source: str, ranks: int, device: torch.device) -> None:
        """With several ranks, torch.distributed's default group must span them."""
        self.folder, self.device = resolve_model(source), device
        self.dtype = compute_dtype(config.dtype, device)
        self.model = load_model(self.folder, "auto", config.trust_remote_code)
        self.sharding = Sharding(ranks, config.parallelism, device)
        self._budget = config.micro_batch_tokens
        self._cores = CoreShare()
        self._scorer = self._prepare(Scorer(self.model, self.dtype, device))
        self.sharding.wrap_layers(self._scorer)
        for layer in self._scorer.layers[::4]:
            layer.register_forward_hook(self._follow_the_work)

    @torch.no_grad()
    def logprobs(self, episodes: list[Episode]) -> list[list[float]]:
        """Of each episode's tokens, with 0 where its mask is off."""
        self._check(episodes)
        results: list[list[float]] = [[] for _ in episodes]
        with self._cores.busy():
            for indices, batch in self._micro_batches(episodes):
                for index, row in zip(indices, self._scorer(batch)[0].tolist(), strict=False):
                    results[index] = row[: len(episodes[index].token_ids)]
        return results

    def _prepare(self, scorer: Scorer) -> Scorer:
        """Put the model in place, and return what computes with it."""
        self.sharding.place(scorer.requires_grad_(False), trained=self.dtype, frozen=self.dtype)
        return scorer

    def _check(self, episodes: list[Episode]) -> None:
        """Raise on every rank, or on none: the others would wait in a collective."""
        problem = None
        try:
            for episode in episodes:
                check_episode(episode, self.model.config.get_text_config().vocab_size)
        except (TypeError, ValueError) as error:
            problem = error
        if first := next(filter(None, self.sharding.gather(problem)), None):
            raise first

    def _micro_batches(self, episodes: list[Episode]) -> Iterator[tuple[list[int], list[Episode]]]:
        """All ranks run the same number, at least one. One that has run out gets a filler with no index."""
        batches = list(micro_batches(episodes, self._budget, self._scorer.uses_tree))
        batches += [[]] * (max(1, *self.sharding.gather(len(batches))) - len(batches))
        for indices in batches:
            yield indices, [episodes[i] for i in indices] or [_FILLER]

    def _follow_the_work(self, layer: Any, inputs: Any, output: Any) -> None:
        self._cores.rebalance()
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(lambda _: self._cores.rebalance())
