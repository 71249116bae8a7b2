"""All that is settled before a process starts, so that a mistake is reported at once."""

import inspect
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forge.controller import ForgeActor
from forge.controller.options import Options
from forge.controller.placement import check_placement
from forge.data.datasets import load_rows
from forge.data.rewards.pool import RewardPool
from forge.errors import ConfigError, ForgeError
from forge.harness.config import RECIPES, RunConfig
from forge.harness.config_file import RUN_MARKER
from forge.harness.recipe import Recipe
from forge.harness.tasks import TaskSet
from forge.harness.unused import unused_keys
from forge.rl.advantages import advantage_function
from forge.rl.config import LossConfig
from forge.util.extras import require_extra
from forge.util.hub import resolve_model
from forge.util.imports import import_object, import_path, without_gc
from forge.util.logging import get_logger
from forge.util.schema import parse, suggest

logger = get_logger(__name__)


@dataclass
class Plan:
    config: RunConfig
    """With what the recipe assumes filled in."""
    recipe: Recipe
    training: TaskSet
    held_out: TaskSet | None
    handles: dict[str, Any]
    """The services by name, once they have started."""

    @property
    def meshes(self) -> dict[str, Options]:
        """The config's meshes, without generators that nothing would use."""
        idle = self.recipe.layout != "prompt" and not (self.recipe.samples or self.evaluates_samples)
        return {name: mesh for name, mesh in self.config.meshes.items() if not (idle and name == "policy")}

    @property
    def evaluates_loss(self) -> bool:
        """Whether evaluation runs the trainer."""
        return self.recipe.layout != "prompt" or not self.evaluates_samples

    @property
    def evaluates_samples(self) -> bool:
        """Whether evaluation runs the generators."""
        return bool(self.held_out) and (self.config.has_rewards or self.recipe.samples)

    @property
    def eval_metric(self) -> str:
        """What evaluations are compared by."""
        return "eval/reward" if self.config.has_rewards else f"eval/{self.recipe.eval_metric}"

    @property
    def waits_for_evaluations(self) -> bool:
        """Whether an evaluation, or what is done about it, needs the trainer to stand still."""
        settings = self.config.eval
        return bool(settings and (settings.keep_best or settings.patience or not self.config.has_rewards))

    def evaluates_at(self, step: int) -> bool:
        config = self.config
        in_between = config.weight_sync or not self.evaluates_samples
        return bool(
            config.eval
            and (step == 0 or step >= config.steps or (in_between and step % config.eval.every == 0))
        )

    def is_out_of_patience(self, evaluations: list[dict[str, Any]]) -> bool:
        if not (self.config.eval and self.config.eval.patience and evaluations):
            return False
        best = max(evaluations, key=self.merit)
        return sum(line["step"] > best["step"] for line in evaluations) >= self.config.eval.patience

    def merit(self, evaluation: dict[str, Any]) -> float:
        """Higher for a better evaluation."""
        if (value := evaluation.get(self.eval_metric)) is None:
            return -math.inf
        return value if self.config.has_rewards else -value

    def tasks_in(self, step: int) -> int:
        """How many rows a step draws. The last of so many epochs takes what is left."""
        config = self.config
        if not config.epochs:
            return config.prompts_per_step
        left = math.ceil(config.epochs * len(self.training.rows)) - (step - 1) * config.prompts_per_step
        return min(config.prompts_per_step, left)


@without_gc()
def make_plan(config: RunConfig) -> Plan:
    """Build the recipe and read the rows. The caller's `config` stays as it is."""
    trainer = config.trainer.model_copy(update={"checkpoint": config.trainer.checkpoint.model_copy()})
    config = config.model_copy(update={"trainer": trainer, "services": config.services.model_copy()})
    recipe = _make_recipe(config)
    rows = load_rows(config.dataset, recipe.layout)
    held_out, source = None, config.dataset
    if config.eval and config.eval.fraction:
        rows, held_out = rows.split(config.eval.fraction)
    if config.eval:
        source = config.eval.source(config.dataset)
        held_out = (held_out or load_rows(source, recipe.layout))[: config.eval.limit]
    _choose_loss(config, recipe)
    recipe.configure(config)
    handles: dict[str, Any] = {}
    training = TaskSet(rows, config.dataset, config, recipe.layout, handles)
    evaluated = TaskSet(held_out, source, config, recipe.layout, handles) if held_out else None
    return Plan(config, recipe, training, evaluated, handles)


def check_training(plan: Plan) -> None:
    """Raise now what would otherwise show only once the models have loaded, and report idle settings."""
    config, trainer = plan.config, plan.config.trainer
    for key, reason in unused_keys(config, plan.recipe).items():
        logger.warning(f"{key} has no effect: {reason}.")
    if config.epochs:
        config.steps = math.ceil(math.ceil(config.epochs * len(plan.training.rows)) / config.prompts_per_step)
    _leave_others_checkpoints_alone(config)
    _check_services(plan)
    _check_models(plan)
    advantage_function(trainer.loss)
    for name in (trainer.loss.name, trainer.lr_scheduler.name):
        if isinstance(name, str) and ":" in name:
            import_object(name)
    if trainer.lora:
        require_extra("peft", "lora")
    for dashboard in config.report_to:
        require_extra(dashboard, dashboard)
    if config.group_size == 1 and config.recipe == "grpo" and not trainer.loss.advantage:
        logger.warning("With group_size 1 no sample has another to be compared with, so nothing is learnt.")


def check_rewards(pool: RewardPool, tasks: TaskSet) -> None:
    """Raise if a reward needs a column or a target that the rows don't have."""
    rows = tasks.rows
    pool.check(rows.columns, has_target=rows.answer_field is not None or rows[0].target is not None)


def _make_recipe(config: RunConfig) -> Recipe:
    name = import_path(config.recipe)
    cls = import_object(RECIPES.get(name, config.recipe))
    if not (inspect.isclass(cls) and issubclass(cls, Recipe)):
        raise ConfigError(f"The recipe {name} must be a subclass of forge.recipes.Recipe.")
    if cls.batch is Recipe.batch or not inspect.iscoroutinefunction(cls.batch):
        raise ConfigError(f"The recipe {name} needs the method `async def batch(self, run, tasks)`.")
    try:
        return cls(**config.recipe_args)
    except ForgeError:
        raise
    except Exception as error:
        raise ConfigError(f"The recipe {name} can't be built: {error!r}. Check `recipe_args`.") from error


def _choose_loss(config: RunConfig, recipe: Recipe) -> None:
    loss = config.trainer.loss
    if not recipe.loss or loss.name == recipe.loss:
        return
    if "name" not in loss.model_fields_set:
        values = loss.model_dump(exclude_unset=True) | {"name": recipe.loss}
        config.trainer.loss = parse(LossConfig, values, "trainer.loss")
    elif recipe.layout != "prompt" and loss.is_built_in:
        raise ConfigError(
            f"The recipe {import_path(config.recipe)} trains with the loss {recipe.loss}, or one of your "
            f"own, but trainer.loss.name is {loss.name}. Remove that key."
        )


def _leave_others_checkpoints_alone(config: RunConfig) -> None:
    """A config that was copied from a run may still name that run's checkpoints."""
    folder, own = Path(config.trainer.checkpoint.folder).resolve(), Path(config.output_dir, "checkpoints")
    if folder.name == "checkpoints" and folder != own.resolve() and (folder.parent / RUN_MARKER).exists():
        config.trainer.checkpoint.folder = str(own)
        logger.warning(
            f"trainer.checkpoint.folder belongs to the run in {folder.parent}, so this run uses {own}. "
            "To start from one of that run's checkpoints, name it as `model`."
        )


def _check_services(plan: Plan) -> None:
    from forge.harness.services import actor_class  # imports torch

    config = plan.config
    for name, service in config.services.own.items():
        if not service.actor:
            hint = suggest(name, ["policy", "reference"]) if not service.args else ""
            raise ConfigError(
                f"services.{name} is a service of your own, so it needs an `actor`. {hint}".strip()
            )
        cls = actor_class(service)
        if not (inspect.isclass(cls) and issubclass(cls, ForgeActor)):
            raise ConfigError(f"services.{name}.actor must be a subclass of forge.controller.ForgeActor.")
        try:
            inspect.signature(cls).bind(**service.args)
        except TypeError as error:
            raise ConfigError(f"services.{name}.args don't fit {cls.__name__}: {error}.") from None
    elsewhere = config.provisioner.launcher != "local"  # those hosts are checked once they are there
    check_placement(
        {name: options for name, options in plan.meshes.items() if not (options.hosts and elsewhere)}
    )


def _check_models(plan: Plan) -> None:
    from forge.models.loading import check_tensor_parallel, load_model_config  # imports torch

    trainer = plan.config.trainer
    shape = load_model_config(resolve_model(trainer.initial_model, weights=False), trainer.trust_remote_code)
    degree = trainer.parallelism.tensor_parallel_degree
    check_tensor_parallel(shape, degree, "trainer.parallelism.tensor_parallel_degree")
