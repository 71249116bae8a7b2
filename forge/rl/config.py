"""The settings of the objective, and what each built-in loss assumes when they are left out."""

from typing import NamedTuple

from pydantic import Field, field_validator

from forge.util.imports import check_name
from forge.util.schema import Settings


class Defaults(NamedTuple):
    advantage: str
    clip_low: float
    clip_high: float


DEFAULTS = {
    "grpo": Defaults("standardized", 0.2, 0.2),
    "dr_grpo": Defaults("centered", 0.2, 0.2),
    "dapo": Defaults("standardized", 0.2, 0.28),
    "gspo": Defaults("standardized", 3e-4, 4e-4),
    "cispo": Defaults("standardized", 1.0, 4.0),
    "rloo": Defaults("leave_one_out", 1.0, 4.0),
}


class LossConfig(Settings):
    name: str = "grpo"
    """`grpo`, `dr_grpo`, `dapo`, `gspo`, `cispo`, `rloo`, or the import path of `fn(batch, totals)`."""
    beta: float = Field(0.0, ge=0)
    """Weight of the KL penalty against the reference model, which starts only when this is above 0."""
    clip_low: float | None = Field(None, ge=0, le=1)
    """The importance ratio is clipped below at 1 minus this. The default depends on the loss."""
    clip_high: float | None = Field(None, ge=0)
    """The importance ratio is clipped above at 1 plus this. The default depends on the loss."""
    importance_cap: float | None = Field(None, ge=1)
    """Truncates importance weights at this value without cutting off their gradient."""
    advantage: str | None = None
    """`standardized`, `centered`, `leave_one_out`, or the import path of `fn(rewards)`. The default depends
    on the loss."""

    @property
    def defaults(self) -> Defaults:
        return DEFAULTS.get(self.name, DEFAULTS["grpo"])

    @field_validator("name")
    @classmethod
    def _known_loss(cls, name: str) -> str:
        return check_name(name, "loss", DEFAULTS)

    @field_validator("advantage")
    @classmethod
    def _known_advantage(cls, name: str | None) -> str | None:
        known = {defaults.advantage for defaults in DEFAULTS.values()}
        return None if name is None else check_name(name, "advantage", known)
