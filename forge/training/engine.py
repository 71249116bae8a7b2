"""One optimizer step on a batch of episodes."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from forge.errors import ConfigError
from forge.models.loading import named_weights
from forge.rl.losses import Objective, StepTotals, TokenBatch
from forge.training.batching import chosen, padded
from forge.training.config import TrainerConfig
from forge.training.forward import ForwardEngine
from forge.training.lora import Adapters
from forge.training.parallel import local
from forge.training.precision import WorkingCopy
from forge.training.scorer import Scorer
from forge.types import Episode


class TrainingEngine(ForwardEngine):
    def __init__(self, config: TrainerConfig, ranks: int, device: torch.device) -> None:
        if config.lr_scheduler.name != "constant" and config.lr_scheduler.total_steps is None:
            raise ConfigError(f"A {config.lr_scheduler.name} schedule needs lr_scheduler.total_steps.")
        self.config = config
        self.step = 0
        self.adapters: Adapters | None = None
        self.before_update: Callable[[], None] = lambda: None
        self._working: WorkingCopy | None = None
        self._objective = Objective(config.loss)
        torch.manual_seed(config.seed or 0)  # the same on all ranks, which must agree on new adapters
        super().__init__(config, config.initial_model, ranks, device)

        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        by_mesh: dict[Any, list[Tensor]] = {}  # a fused kernel takes tensors of one mesh
        for parameter in self.trained.values():
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        settings = config.optimizer.model_dump(exclude={"name", "max_grad_norm"})
        self.optimizer = torch.optim.AdamW([{"params": p} for p in by_mesh.values()], fused=True, **settings)

    @property
    def model_parts(self) -> list[torch.nn.Module]:
        """The transformers modules that hold the fp32 master weights."""
        return [self.model]

    def published(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors of a weight version, and its metadata."""
        if self.adapters:
            return self.adapters.weights(), self.adapters.metadata
        return named_weights(self.model), {}

    def train_step(self, episodes: list[Episode]) -> dict[str, Any]:
        """Each rank passes its share, and gets the whole step's metrics. A non-finite step is skipped."""
        self._check(episodes)
        episodes = [episode for episode in episodes if any(chosen(episode))]
        totals = self._totals(episodes)
        if self._objective.skips_zero_advantage:
            # One stays when none has a gradient, so that the step still measures its gap to the sampler.
            episodes = [episode for episode in episodes if episode.advantage] or episodes[:1]

        with self._cores.busy():
            self.optimizer.zero_grad()
            if self._working:
                self._working.refresh()
            own: Counter[str] = Counter()
            for indices, batch in self._micro_batches(episodes):
                own.update(self._backward(batch, totals, counts=bool(indices)))
            metrics = _averages(self.sharding.gather(own))
            gradients = {name: p.grad for name, p in self.trained.items() if p.grad is not None}
            norm = self.sharding.finish_gradients(gradients)
            lr = self.config.optimizer.lr * self.config.lr_scheduler.factor(self.step + 1)
            finite = math.isfinite(norm) and math.isfinite(metrics["loss"])
            if finite:
                self._update(list(gradients.values()), norm, lr)
        self.step += 1
        metrics |= {"grad_norm": norm, "lr": lr}
        reported = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        return {**reported, "step": self.step, "skipped": not finite}

    def _prepare(self, scorer: Scorer) -> Scorer:
        if self.config.lora:
            self.adapters = Adapters(self.model, self.config.lora)
        alone = self.sharding.ranks == 1
        self.sharding.place(scorer, trained=torch.float32, frozen=self.dtype if alone else torch.float32)
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if alone and self.device.type == "cpu" and head and embedding.weight is head.weight:
            embedding.sparse = True  # its few rows are added to the head's gradient, with no second matrix
        if alone and self.dtype != torch.float32:
            self._working = WorkingCopy(scorer)
            return self._working.scorer
        return scorer

    def _totals(self, episodes: list[Episode]) -> StepTotals:
        own = [(sum(chosen(e)), e.max_tokens or len(e.token_ids)) for e in episodes]
        everyone = [pair for pairs in self.sharding.gather(own) for pair in pairs]
        tokens, budgets = zip(*everyone, strict=True) if everyone else ((), ())
        return StepTotals(sequences=len(everyone), tokens=sum(tokens), max_tokens=max(budgets, default=1))

    def _backward(self, episodes: list[Episode], totals: StepTotals, counts: bool) -> dict[str, float]:
        """Add a micro-batch's gradient, and return sums over its tokens."""
        logprobs, entropy, mask = self._scorer(episodes)
        if not counts:
            (0 * logprobs.sum()).backward()
            return {}
        sampler = logprobs.detach().clone()
        for row, episode in zip(sampler, episodes, strict=True):
            if episode.logprobs is not None:
                row[: len(episode.logprobs)] = row.new_tensor(episode.logprobs)
        references = [episode.ref_logprobs for episode in episodes if episode.ref_logprobs is not None]
        reference = padded(references, self.device) if len(references) == len(episodes) else None
        advantages = sampler.new_tensor([episode.advantage for episode in episodes])
        before = sampler.where(mask.new_tensor([[e.ratio_to_sampler] for e in episodes]), logprobs.detach())
        loss, sums = self._objective(TokenBatch(logprobs, before, reference, advantages, mask), totals)
        (loss * self.sharding.dp).backward()  # FSDP2 averages over ranks, and the shares must add up
        sums |= {"loss": loss, "tokens": mask.sum(), "entropy": entropy.sum()}
        sums["gap"] = (logprobs - sampler)[mask].abs().sum()
        return {key: value.item() for key, value in sums.items()}

    def _update(self, gradients: list[Tensor], norm: float, lr: float) -> None:
        limit = self.config.optimizer.max_grad_norm
        if limit and norm > limit:
            for gradient in gradients:
                local(gradient).mul_(limit / norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.before_update()
        self._cores.rebalance()
        self.optimizer.step()


def _averages(ranks: list[Counter[str]]) -> dict[str, float]:
    def total(key: str) -> float:
        return sum(sums[key] for sums in ranks)

    names = {"entropy": "entropy", "clip_fraction": "clipped", "kl": "kl", "logprob_gap": "gap"}
    per_token = {name: total(key) / max(1, total("tokens")) for name, key in names.items()}
    return {"loss": float(total("loss")), "tokens/trained": total("tokens"), **per_token}
