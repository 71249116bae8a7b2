"""Raise now what would otherwise show only once the models have loaded."""

from forge.controller.placement import check_placement
from forge.recipes.config import RunConfig
from forge.rl.advantages import advantage_function
from forge.util.extras import require_extra
from forge.util.hub import resolve_model
from forge.util.imports import import_object


def check_training(config: RunConfig) -> None:
    elsewhere = config.provisioner.launcher != "local"  # those hosts are checked once they are there
    check_placement({name: o for name, o in config.meshes.items() if not (o.hosts and elsewhere)})
    trainer = config.trainer
    _check_model(config)
    advantage_function(trainer.loss)
    if ":" in trainer.loss.name:
        import_object(trainer.loss.name)
    if trainer.lora:
        require_extra("peft", "lora")
    for dashboard in config.report_to:
        require_extra(dashboard, dashboard)


def _check_model(config: RunConfig) -> None:
    from forge.models.loading import check_tensor_parallel, load_model_config  # imports torch

    trainer = config.trainer
    shape = load_model_config(resolve_model(trainer.initial_model, weights=False), trainer.trust_remote_code)
    degree = trainer.parallelism.tensor_parallel_degree
    check_tensor_parallel(shape, degree, "trainer.parallelism.tensor_parallel_degree")
