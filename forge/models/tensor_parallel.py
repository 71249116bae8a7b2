"""How a model's layers are split over ranks: transformers' plan, checked and completed."""

import re
from dataclasses import dataclass, field
from typing import Any

from forge.errors import ConfigError

_SPLITS_OUTPUT = ("colwise", "colwise_gather_output", "colwise_rep")
_SPLITS_INPUT = ("rowwise", "rowwise_split_input", "rowwise_rep")
_PER_HEAD_NORM = re.compile(r"[qkv]_(layer)?norm")
_BEFORE_THE_SPLIT = re.compile(r"(q|kv)_a_\w+")  # latent attention's first projections


@dataclass
class SplitPlan:
    styles: dict[str, str] = field(default_factory=dict)
    """For transformers' `apply_tensor_parallelism`. The embeddings and the output head stay whole."""
    partial: set[str] = field(default_factory=set)
    """Whole parameters that see only one rank's heads, so that the ranks' gradients must be summed.

    transformers names only some, and would sum the accumulated gradient again with every micro-batch.
    """
    experts: list[str] = field(default_factory=list)
    """A mixture's stacks of experts. They aren't split, as checkpoints can't describe their packed shards."""


def split_plan(model: Any, size: int, key: str) -> SplitPlan:
    """Plan to split a model `size` ways, or raise. `key` is the setting that asks for it."""
    decoder, plan = model.get_decoder(), SplitPlan()
    family = model.config.get_text_config().model_type
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    given = getattr(decoder.config, "base_model_tp_plan", None) or {}

    def style_of(name: str) -> str | None:
        return given.get(_generic(name.removeprefix(f"{prefix}.")))

    def refuse(cause: str) -> ConfigError:
        return ConfigError(f"{key} is {size}, but {family} models can't be split: {cause}. Use 1.")

    counts = {model.config.get_text_config().num_attention_heads} if given else set()
    for name, module in decoder.named_modules(prefix=prefix):
        style, parent_name = style_of(name), name.rpartition(".")[0]
        if name.endswith(".experts") and any(p.ndim == 3 for p in module.parameters(recurse=False)):
            plan.experts.append(name)
        elif module is decoder.get_input_embeddings() or style in (None, "embedding_rowwise"):
            continue
        elif style == "replicated_with_grad_allreduce":
            plan.partial |= {full for full, _ in module.named_parameters(name)}
        elif style in (*_SPLITS_OUTPUT, *_SPLITS_INPUT, "mla_kv_a_proj") and hasattr(module, "in_features"):
            plan.styles[_generic(name)] = style
            if style in _SPLITS_INPUT:
                counts.add(module.in_features)
            elif style == "colwise":  # each rank then computes on with its own heads
                counts.add(module.out_features // getattr(model.get_submodule(parent_name), "head_dim", 1))
            elif style in _SPLITS_OUTPUT:
                counts.add(module.out_features)
        elif not hasattr(module, "num_embeddings"):
            raise refuse(f"Forge doesn't know the style {style} of {name}")
    if not plan.styles:
        raise refuse("transformers has no plan for it")

    blocks = {name.rpartition(".")[0] for name, _ in model.named_modules() if style_of(name) == "colwise"}
    for block in sorted(blocks):
        for name, _ in model.get_submodule(block).named_parameters():
            child = name.partition(".")[0]
            if style_of(f"{block}.{child}") or _BEFORE_THE_SPLIT.fullmatch(child):
                continue
            if not _PER_HEAD_NORM.fullmatch(child):
                raise refuse(f"transformers' plan leaves out {block}.{name}")
            plan.partial.add(f"{block}.{name}")

    sizes = [n for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
    if size not in sizes:
        raise ConfigError(
            f"{key} is {size}, but it must divide the model's numbers of heads and its layers' widths, "
            f"{sorted(counts)}. Use one of {sizes}."
        )
    return plan


def _generic(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)
