"""An environment that lets the model call plain Python functions."""

import functools
import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError, create_model

from forge.data.environments import Observation, Step
from forge.data.replies import ToolCall
from forge.errors import ConfigError
from forge.rollouts.calling import call, with_services
from forge.types import Row
from forge.util.schema import Settings

_MAX_CALLS_PER_TURN = 16


class ToolEnvironment:
    """Runs the calls in each of the model's turns. A turn without one is the final answer.

    A call that is malformed, raises, runs out of time or returns too much is counted, and the model is told.
    """

    def __init__(
        self,
        functions: Sequence[Callable[..., Any]],
        timeout: float = 30.0,
        max_result_length: int = 2000,
        services: Mapping[str, Any] | None = None,
    ) -> None:
        self._functions = {getattr(fn, "__name__", type(fn).__name__): fn for fn in functions}
        if len(self._functions) < len(functions):
            raise ConfigError("Two tools have the same name. Rename one.")
        self._timeout, self._max_result_length = timeout, max_result_length
        self._services = {} if services is None else services
        self.tools = [_schema(name, fn) for name, fn in self._functions.items()]

    def reset(self, row: Row) -> Observation:
        return row.prompt

    async def run(self, requests: list[ToolCall]) -> Step:
        """Answer a turn's calls. It takes the place of an environment's `step`."""
        counts = Counter({"tool_calls": len(requests)})
        results = [await self._result(request, counts) for request in requests[:_MAX_CALLS_PER_TURN]]
        if len(requests) > _MAX_CALLS_PER_TURN:
            counts["tool_malformed"] += len(requests) - _MAX_CALLS_PER_TURN
            results.append(f"Error: only the first {_MAX_CALLS_PER_TURN} calls of a turn are run.")
        return Step([{"role": "tool", "content": result} for result in results] or None, counts=dict(counts))

    async def _result(self, request: ToolCall, counts: Counter[str]) -> str:
        result = await self._attempt(request, counts)
        if len(result) > self._max_result_length:
            counts["tool_oversized"] += 1
            left_out = len(result) - self._max_result_length
            return f"{result[: self._max_result_length]}\n[{left_out} more characters were cut]"
        return result

    async def _attempt(self, request: ToolCall, counts: Counter[str]) -> str:
        try:
            bound = self._bind(request)
        except (ValueError, RecursionError) as error:
            counts["tool_malformed"] += 1
            return f"Error: malformed tool call: {error}"
        try:
            result = await call(bound, timeout=self._timeout)
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:
            counts["tool_timeouts" if isinstance(error, TimeoutError) else "tool_errors"] += 1
            return f"Error: {type(error).__name__}: {error}"

    def _bind(self, request: ToolCall) -> Callable[[], Any]:
        if request.problem:
            raise ValueError(request.problem)
        if request.name not in self._functions:
            raise ValueError(f"there is no tool {request.name!r}, only {', '.join(self._functions)}")
        fn = self._functions[request.name]
        try:
            valid = _arguments_model(fn).model_validate(request.arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, p['loc'])) or 'arguments'}: {p['msg']}" for p in error.errors())
            raise ValueError("; ".join(problems)) from None
        given = {name: getattr(valid, name) for name in valid.model_fields_set}
        return functools.partial(with_services(fn, self._services) if _asks_for_services(fn) else fn, **given)


def _asks_for_services(fn: Callable[..., Any]) -> bool:
    """Whether `services` means the run's handles. With a type of its own, it is the model's to fill."""
    parameter = inspect.signature(fn, eval_str=True).parameters.get("services")
    return parameter is not None and (
        parameter.annotation in (parameter.empty, dict) or "Handle" in str(parameter.annotation)
    )


@functools.lru_cache(maxsize=256)
def _arguments_model(fn: Callable[..., Any]) -> type[Settings]:
    fields: dict[str, Any] = {
        p.name: (Any if p.annotation is p.empty else p.annotation, ... if p.default is p.empty else p.default)
        for p in inspect.signature(fn, eval_str=True).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and not (p.name == "services" and _asks_for_services(fn))
    }
    return create_model("Arguments", __base__=Settings, **fields)


@functools.lru_cache(maxsize=256)
def _schema(name: str, fn: Callable[..., Any]) -> dict[str, Any]:
    """The function as chat templates expect it, from its annotations and its docstring."""
    try:
        parameters = _arguments_model(fn).model_json_schema()
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"The tool '{name}' must take values that JSON can hold: {reason}") from None
    for part in (parameters, *parameters["properties"].values()):
        part.pop("title", None)  # these would cost tokens in every prompt
    del parameters["additionalProperties"]
    return {
        "type": "function",
        "function": {"name": name, "description": inspect.getdoc(fn) or "", "parameters": parameters},
    }
