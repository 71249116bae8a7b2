"""The log-probabilities that a model gives to episodes' tokens."""

import types
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from forge.models.loading import supports_prefix_tree
from forge.models.tree import PrefixTree, TreeAttention
from forge.training.batching import chosen, inputs, padded
from forge.training.head import head_logprobs
from forge.types import Episode

_PAD_TO = 32  # matmul kernels are generated per shape, so few shapes are better


class Scorer(torch.nn.Module):
    """A module, so that FSDP2 gathers the output head for the whole of `forward`."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.model, self.dtype, self.device = model, dtype, device
        self.uses_tree = supports_prefix_tree(model.config)
        if self.uses_tree:
            model.set_attn_implementation("forge_tree")
            for layer in model.model.layers:
                layer.mlp.forward = types.MethodType(_lean_mlp, layer.mlp)

    @property
    def layers(self) -> list[torch.nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def forward(self, episodes: list[Episode]) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, entropies and the mask of the model's own tokens, each [episode, token]."""
        mask = padded([chosen(episode) for episode in episodes], self.device, torch.bool)
        targets = padded([episode.token_ids for episode in episodes], self.device, torch.int64)[mask]
        score = self._score_tree if self.uses_tree else self._score_rows
        values = score(episodes, mask, targets, episodes[0].temperature or 1.0)
        logprobs, entropy = (x.new_zeros(mask.shape).masked_scatter(mask, x) for x in values)
        return logprobs, entropy, mask

    def _score_tree(
        self, episodes: list[Episode], mask: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        tree = PrefixTree([inputs(episode) for episode in episodes], _PAD_TO)
        config = self.model.config
        group = config.num_attention_heads // config.num_key_value_heads
        hidden = self.model.model(
            input_ids=targets.new_tensor([tree.tokens]),
            position_ids=targets.new_tensor([tree.positions]),
            attention_mask=mask.new_ones(1, 1, 1, 1),  # given a 4-D one, transformers builds none
            use_cache=False,
            tree_attention=TreeAttention(tree, group, self.dtype, self.device),
        ).last_hidden_state[0]
        nodes = [path[len(e.prompt_ids) - 1 :] for path, e in zip(tree.paths, episodes, strict=True)]
        rows = targets.new_tensor(
            np.concatenate([n[chosen(e)] for n, e in zip(nodes, episodes, strict=True)])
        )
        return head_logprobs(hidden, self.model.lm_head.weight, rows, targets, temperature)

    def _score_rows(
        self, episodes: list[Episode], mask: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Any model. Padding goes on the right, where causal attention never looks."""
        tokens = padded([inputs(episode) for episode in episodes], self.device, torch.int64)
        logits = self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        row, offset = mask.nonzero(as_tuple=True)
        starts = tokens.new_tensor([len(episode.prompt_ids) - 1 for episode in episodes])
        distribution = (logits[row, starts[row] + offset].float() / temperature).log_softmax(1)
        entropy = torch.special.entr(distribution.detach().exp()).sum(1)
        return distribution.gather(1, targets[:, None])[:, 0], entropy


def _lean_mlp(mlp: Any, x: Tensor) -> Tensor:
    """The activation is a quarter of what a layer keeps for the backward pass, and is cheap to redo."""

    def rest(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    return checkpoint(rest, mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False, preserve_rng_state=False)


@torch.compiler.disable
def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, tree_attention: Any = None, **rest: Any
) -> tuple[Tensor, None]:
    """Without a tree this is plain attention, so the model still works when users call it themselves."""
    if tree_attention is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **rest)
    return tree_attention(*(x.squeeze(0).transpose(0, 1) for x in (query, key, value)))[None], None


AttentionInterface.register("forge_tree", _attend)
AttentionMaskInterface.register("forge_tree", AttentionMaskInterface()["sdpa"])
