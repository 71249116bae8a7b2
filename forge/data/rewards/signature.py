"""Where a reward's arguments come from. Its parameters tell Forge's convention from verl's and TRL's."""

import dis
import inspect
from collections.abc import Callable, Collection
from typing import Any

from forge.data.columns import lookup
from forge.errors import ConfigError

Facts = dict[str, Any]
"""What is known of one response: the values of `_FACTS`, its row's `columns`, and its turns as messages."""

TRL_NAMES = ("prompts", "completions", "completion_ids")

_POSITIONS = ("prompt", "response", "target")
_ALIASES = {"completion": "response", "solution_str": "response", "ground_truth": "target"}
_OTHER_VIEWS = ("messages", "token_ids", "truncated")  # a reward may judge these instead of the text
_FACTS = {name: name for name in (*_POSITIONS, *_OTHER_VIEWS, "prompt_text")} | _ALIASES
_OPTIONAL_IN_VERL: dict[str, Any] = {"data_source": None, "extra_info": {}}


class Signature:
    """A parameter gets the fact of its name, else the column of its name, else the fact of its place."""

    def __init__(self, fn: Callable[..., Any], configured: Collection[str]) -> None:
        """`configured` are the parameters that the config gives values to."""
        signature = inspect.signature(fn)
        signature.bind_partial(**dict.fromkeys(configured))
        everything = signature.parameters.values()
        self._parameters = [
            p
            for p in everything
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name not in configured
        ]
        self.names = [p.name for p in self._parameters]
        self.takes_any_name = any(p.kind is p.VAR_KEYWORD for p in everything)
        self.batched = any(name in TRL_NAMES for name in self.names)
        self._is_wrapper = not self.names and any(p.kind is p.VAR_POSITIONAL for p in everything)
        self._defaults = _OPTIONAL_IN_VERL if "solution_str" in self.names else {}
        self._facts = {name: _FACTS[name] for name in self.names if name in _FACTS}
        self._fallbacks: dict[str, str] = {}
        if not self.batched and not self._is_wrapper:
            self._match_places()
        self._fallbacks |= {name: name for name in ("step", "services") if name in self.names}
        self.needs_target = any(
            self._facts.get(p.name) == "target" and p.default is p.empty and _reads(fn, p.name)
            for p in self._parameters
        )

    @property
    def needed_columns(self) -> list[str]:
        known = {*self._facts, *self._fallbacks, *self._defaults, *TRL_NAMES}
        return [p.name for p in self._parameters if p.default is p.empty and p.name not in known]

    def arguments(self, facts: Facts) -> tuple[list[Any], dict[str, Any]]:
        """The positional ones and the named ones, for one response."""
        columns, named = facts["columns"], {}
        if self.takes_any_name:
            named = {name: value for name, value in columns.items() if name not in _FACTS}
        if self._is_wrapper:
            return [facts[fact] for fact in _POSITIONS], named
        if self.takes_any_name and not self.batched:
            named |= {fact: facts[fact] for fact in _POSITIONS if fact not in self._facts.values()}
        for parameter in self._parameters:
            name = parameter.name
            if name in self._facts:
                named[name] = facts[self._facts[name]]
            elif (value := lookup(columns, name)) is not None:
                named[name] = value
            elif name in self._fallbacks and name not in columns:
                named[name] = facts[self._fallbacks[name]]
            elif name in self._defaults or parameter.default is parameter.empty:
                named[name] = self._defaults.get(name)
        unnamed = [p.name for p in self._parameters if p.kind is p.POSITIONAL_ONLY and p.name in named]
        return [named.pop(name) for name in unnamed], named

    def _match_places(self) -> None:
        taken, second = set(self._facts.values()), self.names[1] if self.names[1:] else None
        if "response" not in taken and not any(name in _OTHER_VIEWS for name in self.names[:2]):
            # fn(question, answer, gold): only the places say what is meant.
            if second is None or second in self._facts:
                raise ConfigError(
                    "it should take (prompt, response, target), or a parameter called response."
                )
            self._facts = dict(zip(self.names, _POSITIONS, strict=False)) | self._facts
        elif second and self._facts.get(second) == "response" and not self._defaults:
            # fn(question, response, expected): the outer two are columns, if there are such columns.
            places = zip(self._parameters, _POSITIONS, strict=False)
            self._fallbacks = {
                p.name: fact for p, fact in places if fact not in taken and p.default is p.empty
            }


def _reads(fn: Any, parameter: str) -> bool:
    """Whether a function's body mentions a parameter."""
    fn = inspect.unwrap(getattr(fn, "func", fn))
    code = getattr(fn, "__code__", None) or getattr(inspect.unwrap(type(fn).__call__), "__code__", None)
    return code is None or any(
        op.opname.startswith("LOAD") and op.argval == parameter for op in dis.get_instructions(code)
    )
