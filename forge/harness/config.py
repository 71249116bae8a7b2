"""A run's settings. Reading them needs no torch, so a mistake is reported at once."""

import dataclasses
import os
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_serializer, field_validator, model_validator

from forge.controller.options import Options
from forge.data.config import DatasetConfig
from forge.data.rewards.config import RewardConfig
from forge.generation.config import GeneratorConfig
from forge.rollouts.config import EnvironmentConfig
from forge.training.config import TrainerConfig
from forge.types import LauncherConfig
from forge.util.imports import Importable, check_name, import_path
from forge.util.schema import Settings, UserPath, suggest

# Short names for import paths. The harness treats these classes as it does a user's.
RECIPES = {
    "grpo": "forge.recipes.grpo:GRPO",
    "sft": "forge.recipes.sft:SFT",
    "dpo": "forge.recipes.dpo:DPO",
    "distill": "forge.recipes.distill:Distill",
}
ACTORS = {
    "generator": "forge.actors.generator:Generator",
    "reference": "forge.actors.reference_model:ReferenceModel",
}


class EvalConfig(DatasetConfig):
    """Takes `dataset`'s keys too, and inherits those that it leaves out."""

    path: str | None = None  # type: ignore[assignment]
    """The rows to evaluate on. Leave it out to use `fraction`, or the dataset's other `split` or `sheet`."""
    chat_template: bool | None = None  # type: ignore[assignment]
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
    keep_best: bool = False
    """Make the run's `model` that of its best evaluation instead of its last step."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row that don't beat the best."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if bool(self.path or self.split or self.sheet is not None) == bool(self.fraction):
            raise ValueError("set either `path` (or `split`) or `fraction`, and the other to null.")
        if self.samples > 1 and not self.temperature:
            raise ValueError("greedy samples are all the same. Set a `temperature`, or `samples` to 1.")
        return self

    def source(self, training: DatasetConfig) -> DatasetConfig:
        """The settings for reading the evaluation rows."""
        own = self.model_dump(include=set(DatasetConfig.model_fields), exclude_defaults=True)
        of_the_file = (
            {"config", "split", "sheet", "encoding"} if self.path not in (None, training.path) else set()
        )
        return DatasetConfig(**training.model_dump(exclude=of_the_file) | own)


class ServiceConfig(Options):
    actor: Importable | None = None
    """`generator`, `reference`, or the import path of a `ForgeActor`. A recipe may supply it."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for its constructor."""

    @field_validator("actor", mode="before")
    @classmethod
    def _known(cls, actor: Any) -> Any:
        return check_name(actor, "actor", ACTORS) if isinstance(actor, str) else actor

    @field_serializer("actor", when_used="json-unless-none")
    def _as_text(self, actor: Any) -> str:
        return import_path(actor)


class ServicesConfig(Settings):
    """Any other key names a [service of your own](#a-service-of-your-own)."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, ServiceConfig] = Field(init=False)

    policy: Options = Options()
    """The generators."""
    reference: Options | None = None
    """The reference model, when `trainer.loss.beta` is above 0. By default, placed like the trainer."""

    @property
    def own(self) -> dict[str, ServiceConfig]:
        return self.__pydantic_extra__

    @model_validator(mode="before")
    @classmethod
    def _without_nones(cls, values: Any) -> Any:
        """`services.judge=null` takes a service out."""
        return {k: v for k, v in values.items() if v is not None} if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _no_trainer(self) -> Self:
        if "trainer" in self.own:
            raise ValueError("the trainer is placed by `actors.trainer`. Give this service another name.")
        return self


class ActorsConfig(Settings):
    trainer: Options = Options()


class RunConfig(Settings):
    model: str
    """A Hub id, or the folder of a model, an adapter, a run or a checkpoint. It is the default for
    `policy.engine_args.model` and `trainer.model`."""
    recipe: Importable = "grpo"
    """`grpo`, `sft`, `dpo`, `distill`, or the import path of a `Recipe`."""
    recipe_args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the recipe's constructor."""
    output_dir: UserPath = "outputs/run"
    """Where the run's records, checkpoints and final model go."""
    resume: bool = True
    """Go on from the newest checkpoint. With false, a used folder is refused."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes the order of the rows and every sample's random stream."""
    steps: int = Field(100, ge=0)
    """Batches to train on in all, counting those of a resumed run."""
    epochs: float | None = Field(None, gt=0)
    """Instead of `steps`: how many times to go through the rows."""
    prompts_per_step: int = Field(8, ge=1)
    """Rows in each step's batch."""
    group_size: int = Field(8, ge=1)
    """Samples of each prompt, which are compared with each other."""
    max_policy_age: int = Field(1, ge=0)
    """Steps that a sample may lag. 0 is on-policy: the two loops take turns."""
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
    services: ServicesConfig = ServicesConfig()
    actors: ActorsConfig = ActorsConfig()
    provisioner: LauncherConfig = LauncherConfig()

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards or (self.environment and self.environment.factory))

    @property
    def repeats_exactly(self) -> bool:
        """Whether the run gives up some overlap so as to repeat bit for bit."""
        return self.max_policy_age == 0 and self.services.policy.num_replicas == 1

    @property
    def meshes(self) -> dict[str, Options]:
        """Everything that the run may start, by the name that it has in logs and in `status.json`."""
        meshes = {"policy": self.services.policy, "trainer": self.actors.trainer}
        if self.trainer.loss.beta:
            like_trainer = self.actors.trainer.model_copy(update={"mesh_name": None})
            meshes["reference"] = self.services.reference or like_trainer
        return {
            name: Options(
                **options.model_dump(include=set(Options.model_fields))
                | {"mesh_name": options.mesh_name or name}
            )
            for name, options in (meshes | self.services.own).items()
        }

    @field_validator("recipe", mode="before")
    @classmethod
    def _known_recipe(cls, recipe: Any) -> Any:
        return check_name(recipe, "recipe", RECIPES) if isinstance(recipe, str) else recipe

    @field_serializer("recipe", when_used="json")
    def _as_text(self, recipe: Any) -> str:
        return import_path(recipe)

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
        if self.recipe == "grpo" and not self.has_rewards:
            raise ValueError("There is no reward. Add one, such as `rewards: [{fn: math}]`.")
        if self.actors.trainer.num_replicas != 1:
            raise ValueError("There is one trainer. To give it more processes, raise actors.trainer.procs.")
        if self.trainer.lora and self.policy.engine_args.model != self.trainer.initial_model:
            raise ValueError("LoRA syncs only adapters, so the policy must start from the trainer's model.")
        meshes = self.meshes
        self.policy.choose_engine(meshes["policy"].world_size, meshes["policy"].with_gpus)
        for name in meshes.keys() & {"trainer", "reference"}:
            self.trainer.check_ranks(meshes[name].world_size)
        return self


def _with_defaults(defaults: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    merged = defaults | values
    for key, default in defaults.items():
        if isinstance(default, dict) and isinstance(section := values.get(key) or {}, dict):
            merged[key] = _with_defaults(default, section)
    return merged
