"""A run's settings. Reading them needs no torch, so a mistake is reported at once."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from omegaconf import OmegaConf
from pydantic import Field, field_validator, model_validator

from forge.controller.options import Options
from forge.data.config import DatasetConfig
from forge.data.environments.config import EnvironmentConfig
from forge.data.rewards.config import RewardConfig
from forge.generation.config import GeneratorConfig
from forge.recipes.paths import files_beside, relinked
from forge.training.config import TrainerConfig
from forge.types import LauncherConfig
from forge.util.config import load_config
from forge.util.schema import Settings, UserPath, parse, suggest

__all__ = ["read_config"]

QUICKSTART = Path(__file__).with_name("quickstart") / "config.yaml"
RUN_MARKER = "run.json"


class EvalConfig(DatasetConfig):
    """Takes `dataset`'s keys too, and inherits those that it leaves out."""

    path: str | None = None  # type: ignore[assignment]
    """The rows to evaluate on. Leave it out to use `fraction`, or another `split` of the dataset."""
    fraction: float | None = Field(None, gt=0, lt=1)
    """Hold this share of the dataset out of training, and evaluate on it."""
    every: int = Field(10, ge=1)
    """Steps between evaluations. There is also one before the first step and one after the last."""
    limit: int | None = Field(None, ge=1)
    """Use only this many rows."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    samples: int = Field(1, ge=1)
    """Samples per row. Above 1, `eval/pass@k` is the share of rows where one earns `pass_reward`."""
    pass_reward: float = 1.0
    """The reward from which a sample counts as a pass."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if bool(self.path or self.split) == bool(self.fraction):
            raise ValueError("set either `path` (or `split`) or `fraction`, and the other to null.")
        if self.samples > 1 and not self.temperature:
            raise ValueError("greedy samples are all the same. Set a `temperature`, or `samples` to 1.")
        return self

    def source(self, training: DatasetConfig) -> DatasetConfig:
        own = self.model_dump(include=set(DatasetConfig.model_fields), exclude_defaults=True)
        of_the_file = {"config", "split", "encoding"} if self.path not in (None, training.path) else set()
        return DatasetConfig(**training.model_dump(exclude=of_the_file) | own)


class Services(Settings):
    policy: Options = Options()
    """The generators."""
    reference: Options | None = None
    """The reference model, when `trainer.loss.beta` is above 0. By default, placed like the trainer."""


class Actors(Settings):
    trainer: Options = Options()


class RunConfig(Settings):
    model: str
    """A Hub id or a folder. It is the default for `policy.engine_args.model` and `trainer.model`."""
    output_dir: UserPath = "outputs/run"
    """Where the run's records, checkpoints and final model go."""
    resume: bool = True
    """Go on from the newest checkpoint. With false, a used folder is refused."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes the order of the rows and every sample's random stream."""
    steps: int = Field(100, ge=0)
    """Optimizer steps in all, counting those of a resumed run."""
    prompts_per_step: int = Field(8, ge=1)
    """Rows in each step's batch."""
    group_size: int = Field(8, ge=1)
    """Samples of each prompt, which are compared with each other."""
    max_policy_age: int = Field(1, ge=0)
    """Optimizer steps that a sample may lag. 0 is on-policy: the two loops take turns."""
    weight_sync: bool = True
    """With false, the generators keep their initial weights."""
    drop_equal_groups: bool = False
    """Replace each group whose rewards are all equal by one from a new prompt."""
    max_refills: int = Field(3, ge=0)
    """How many rounds of such replacements a step may take."""
    mask_truncated: bool = False
    """Leave samples that ran out of tokens out of the loss."""
    report_to: list[Literal["tensorboard", "wandb"]] = []
    """Dashboards that get a copy of the metrics."""
    dataset: DatasetConfig
    eval: EvalConfig | None = None
    rewards: list[RewardConfig] = []
    """A sample's reward is their weighted sum, plus whatever an environment gives."""
    environment: EnvironmentConfig | None = None
    """Makes each sample a conversation of several turns."""
    policy: GeneratorConfig
    trainer: TrainerConfig
    services: Services = Services()
    actors: Actors = Actors()
    provisioner: LauncherConfig = LauncherConfig()

    @property
    def meshes(self) -> dict[str, Options]:
        """Everything that the run starts, by the name that it has in logs and in `status.json`."""
        meshes = {"policy": self.services.policy, "trainer": self.actors.trainer}
        if self.trainer.loss.beta:
            like_trainer = self.actors.trainer.model_copy(update={"mesh_name": None})
            meshes["reference"] = self.services.reference or like_trainer
        return {
            name: options.model_copy(update={"mesh_name": options.mesh_name or name})
            for name, options in meshes.items()
        }

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        model = values.get("model", "")
        output_dir = values.get("output_dir", cls.model_fields["output_dir"].default)
        folder = os.path.join(str(output_dir), "checkpoints")
        trainer = {"model": model, "checkpoint": {"enable": True, "folder": folder}}
        return _with_defaults({"policy": {"engine_args": {"model": model}}, "trainer": trainer}, values)

    @field_validator("provisioner", mode="before")
    @classmethod
    def _launcher_keys(cls, values: Any) -> Any:
        known = [field.name for field in dataclasses.fields(LauncherConfig)]
        for key in values if isinstance(values, dict) else ():
            if key not in known:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), known)}")
        return values or {}

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not self.rewards and not (self.environment and self.environment.factory):
            raise ValueError("There is no reward. Add one, such as `rewards: [{fn: math}]`.")
        if self.actors.trainer.num_replicas != 1:
            raise ValueError("There is one trainer. To give it more processes, raise actors.trainer.procs.")
        if self.trainer.lora and self.policy.engine_args.model != self.trainer.initial_model:
            raise ValueError("LoRA syncs only adapters, so the policy must start from the trainer's model.")
        policy, *trained = self.meshes.values()
        self.policy.choose_engine(policy.world_size, policy.with_gpus)
        for options in trained:
            self.trainer.check_ranks(options.world_size)
        return self


def read_config(path: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a YAML file, by default the quickstart's, and apply `key=value` overrides.

    A file that the YAML names is looked for beside it first, and then in the working directory.
    """
    path = Path(path or QUICKSTART).expanduser()
    values = OmegaConf.to_container(load_config(path))
    anchors = list(files_beside(path.resolve().parent, values))
    if path.name == "config.yaml" and path.with_name(RUN_MARKER).exists():
        anchors += relinked(parse(RunConfig, load_config(path)), path.parent)
    return parse(RunConfig, load_config(path, [*anchors, *overrides]))


def _with_defaults(defaults: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    merged = defaults | values
    for key, default in defaults.items():
        if isinstance(default, dict) and isinstance(section := values.get(key) or {}, dict):
            merged[key] = _with_defaults(default, section)
    return merged
