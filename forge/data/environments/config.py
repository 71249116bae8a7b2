"""Which environment to play, and its limits."""

from typing import Any, Self

from pydantic import Field, field_serializer, model_validator

from forge.data.environments.protocol import Environment
from forge.data.environments.tools import ToolEnvironment
from forge.errors import ConfigError
from forge.util.imports import Importable, import_object, import_path
from forge.util.schema import Settings


class EnvironmentConfig(Settings):
    factory: Importable | None = None
    """The import path of a class or function that makes an environment. It is called for each episode."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `factory`."""
    tools: list[Importable] = Field(default_factory=list)
    """Instead of `factory`: import paths of functions that the model may call."""
    max_turns: int = Field(4, ge=1)
    """The most turns that the model gets in an episode."""
    timeout: float = Field(30.0, gt=0)
    """Seconds that one `reset`, `step` or tool call may take."""
    max_result_length: int = Field(2000, ge=1)
    """A tool's result is cut after this many characters."""

    def create(self) -> Environment:
        """A fresh environment, for one episode."""
        if self.factory is None:
            functions = [import_object(tool) for tool in self.tools]
            return ToolEnvironment(functions, self.timeout, self.max_result_length)
        factory, name = import_object(self.factory), import_path(self.factory)
        try:
            environment = factory(**self.args)
        except Exception as error:
            raise ConfigError(f"Creating the environment {name} failed: {error!r}") from error
        if not all(callable(getattr(environment, method, None)) for method in ("reset", "step")):
            raise ConfigError(f"The environment {name} needs the methods reset(row) and step(text).")
        return environment

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.factory is None) == (not self.tools) or (self.tools and self.args):
            raise ValueError("set either `factory` (with any `args`) or `tools`.")
        return self

    @field_serializer("factory", "tools", when_used="json-unless-none")
    def _as_text(self, value: Any) -> str | list[str]:
        return [import_path(item) for item in value] if isinstance(value, list) else import_path(value)
