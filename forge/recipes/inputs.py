"""A run's rows, as the model will see them. Mistakes are found here, before any process starts."""

import random
from dataclasses import dataclass

from forge.data.config import DatasetConfig
from forge.data.datasets import Dataset, Row, load_rows
from forge.data.prompts import Renderer
from forge.errors import DataError
from forge.recipes.config import RunConfig
from forge.util.hub import resolve_model
from forge.util.imports import without_gc
from forge.util.logging import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class Task:
    """A prompt to sample from."""

    row: Row
    prompt_ids: list[int]
    seed: int


class Prompts:
    """A dataset with its chat template. Rows are rendered as they are needed, so a million cost nothing."""

    def __init__(self, rows: Dataset, source: DatasetConfig, config: RunConfig) -> None:
        from forge.models import loading  # imports torch, which a mistake in the data shouldn't wait for

        args = config.policy.engine_args
        folder = resolve_model(args.model, weights=False)
        tokenizer = loading.load_tokenizer(folder, args.trust_remote_code)
        tools = getattr(config.environment.create(), "tools", None) if config.environment else None
        self.rows = rows
        self.renderer = Renderer(tokenizer, source.system_prompt, source.chat_template_kwargs, tools)
        model_config = loading.load_model_config(folder, args.trust_remote_code)
        self.context = loading.context_length(model_config, args.max_model_len)
        self._seed, self._new_tokens = config.seed, config.policy.sampling_params.max_tokens
        self._warned = False
        if not any(len(self._render(row)) + self._new_tokens <= self.context for row in rows):
            raise DataError(
                f"No prompt of {source.path} leaves room for {self._new_tokens} new tokens in a context of "
                f"{self.context}. Lower policy.sampling_params.max_tokens, or shorten the prompts."
            )

    def task(self, index: int, occasion: object) -> Task | None:
        """None if the prompt leaves no room for the new tokens. Each `occasion` has its own random stream."""
        row = self.rows[index]
        prompt_ids = self._render(row)
        if len(prompt_ids) + self._new_tokens <= self.context:
            return Task(row, prompt_ids, random.Random(f"{self._seed}/{occasion}").getrandbits(62))
        if not self._warned:
            self._warned = True
            logger.warning(
                f"{row.source}: {len(prompt_ids)} prompt tokens and {self._new_tokens} new ones don't fit "
                f"a context of {self.context}. Such rows are skipped, and counted in the metrics."
            )
        return None

    def _render(self, row: Row) -> list[int]:
        try:
            return self.renderer.render(row.prompt)
        except DataError as error:
            raise DataError(f"{row.source}: {error}") from None


@without_gc()
def load_inputs(config: RunConfig) -> tuple[Prompts, Prompts | None]:
    """The prompts to train on, and those to evaluate on."""
    rows = load_rows(config.dataset)
    if not config.eval:
        return Prompts(rows, config.dataset, config), None
    source = config.eval.source(config.dataset)
    rows, held_out = rows.split(config.eval.fraction) if config.eval.fraction else (rows, load_rows(source))
    return Prompts(rows, config.dataset, config), Prompts(held_out[: config.eval.limit], source, config)
