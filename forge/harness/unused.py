"""Find the settings that a user has changed, and that the other settings leave without effect."""

from collections.abc import Iterator
from typing import Any

from forge.harness.config import RunConfig
from forge.harness.config_file import flattened
from forge.harness.recipe import Recipe
from forge.types import LauncherConfig
from forge.util.imports import import_path

_OF_GRPO = ("drop_equal_groups", "max_refills", "mask_truncated", "trainer.loss.advantage")
_OF_READING = ("prompt_field", "answer_field", "config", "encoding", "prompt_template")
_OF_SLURM = ("nodes", "job_name", "slurm_args", "queue_timeout")


def unused_keys(config: RunConfig, recipe: Recipe) -> dict[str, str]:
    """Each such key, with the reason."""
    changed = flattened(config.model_dump(exclude_defaults=True, exclude={"provisioner"}))
    defaults = vars(LauncherConfig())
    changed |= {f"provisioner.{k}": v for k, v in vars(config.provisioner).items() if v != defaults[k]}
    # A run fills these in itself.
    if config.policy.engine_args.model == config.model:
        del changed["policy.engine_args.model"]
    if changed.get("trainer.checkpoint.folder") == f"{config.output_dir}/checkpoints":
        del changed["trainer.checkpoint.folder"]

    unused: dict[str, str] = {}
    for keys, reason in _idle_settings(config, recipe):
        for key in changed:
            if any(key == idle or key.startswith(f"{idle}.") for idle in keys):
                unused.setdefault(key, reason)
    policy = config.services.policy
    for section, own in [
        ("trainer", config.trainer.unused_keys()),
        ("policy", config.policy.unused_keys(policy.world_size, policy.with_gpus)),
    ]:
        unused = {f"{section}.{key}": reason.rstrip(".") for key, reason in own.items()} | unused
    return unused


def _idle_settings(config: RunConfig, recipe: Recipe) -> Iterator[tuple[Any, str]]:
    """Keys or sections that do nothing in this config, whatever their value."""
    yield from _idle_in_training(config, recipe)
    yield from _idle_in_evaluation(config, recipe)
    yield from _idle_in_placement(config)


def _idle_in_training(config: RunConfig, recipe: Recipe) -> Iterator[tuple[Any, str]]:
    name, trainer = import_path(config.recipe), config.trainer
    if config.model not in (trainer.model, config.policy.engine_args.model):
        yield ["model"], "trainer.model and policy.engine_args.model both name another"
    if config.epochs:
        yield ["steps"], "epochs replaces it"
    yield [key for key in _OF_GRPO if key not in recipe.settings], f"the recipe {name} doesn't declare it"
    if not config.drop_equal_groups:
        yield ["max_refills"], "drop_equal_groups is off"
    if recipe.layout != "prompt" and not recipe.samples:
        yield ["group_size", "policy.sampling_params.temperature"], f"the recipe {name} doesn't sample"
        if not (config.eval and config.has_rewards):
            never = ["rewards", "environment", "policy", "services.policy", "weight_sync"]
            yield never, f"the recipe {name} doesn't sample, and there is no evaluation with rewards"
    yield ["policy.sampling_params.n"], "a run takes group_size and eval.samples instead"
    yield ["policy.sampling_params.seed", "policy.engine_args.seed"], "a run derives every seed from `seed`"
    if config.environment and config.environment.factory:
        yield ["environment.max_result_length"], "it is for `tools`, not for a `factory`"
    if not trainer.checkpoint.enable:
        yield [f"trainer.checkpoint.{key}" for key in ("folder", "interval", "keep")], "checkpoints are off"


def _idle_in_evaluation(config: RunConfig, recipe: Recipe) -> Iterator[tuple[Any, str]]:
    if not (settings := config.eval):
        return
    if settings.fraction:
        yield [f"eval.{key}" for key in _OF_READING], "with eval.fraction, the rows are read as the dataset's"
    if settings.samples == 1:
        yield ["eval.pass_reward"], "eval.samples is 1"
    if not config.has_rewards:
        yield ["eval.temperature", "eval.pass_reward"], "there are no rewards to evaluate with"
        if not recipe.samples:
            yield ["eval.samples"], "there are no rewards to evaluate with"
    elif not config.weight_sync:
        yield (
            ["eval.every", "eval.patience"],
            "without weight_sync, only the first and last steps are evaluated",
        )


def _idle_in_placement(config: RunConfig) -> Iterator[tuple[Any, str]]:
    if not config.trainer.loss.beta:
        yield ["services.reference"], "trainer.loss.beta is 0, so no reference model starts"
    if config.provisioner.launcher != "slurm":
        yield [f"provisioner.{key}" for key in _OF_SLURM], "the launcher isn't slurm"
    queueing = ("routing", "max_in_flight", "wait_timeout")
    yield [f"actors.trainer.{key}" for key in queueing], "the trainer is one actor, not a service"
    for name, options in config.meshes.items():
        section = "actors.trainer" if name == "trainer" else f"services.{name}"
        if not options.with_gpus:
            yield [f"{section}.gpu_group"], "with_gpus is false"
        if options.num_replicas == 1:
            yield [f"{section}.routing"], "there is one replica"
