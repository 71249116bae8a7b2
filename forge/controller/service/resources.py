"""What a job's services share in the driver, such as the weight store, and how their ranks are given it."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol, TypeVar

from forge.controller.service.replica import Replica
from forge.errors import ConfigError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Resource(Protocol[T_co]):
    """Something in the driver that is built without arguments, and opens itself for its first user."""

    def lend(self, replicas: list[Replica], **options: Any) -> AbstractAsyncContextManager[T_co]:
        """Stay open for as long as a service runs, and give the value that its ranks get."""


class Given(Generic[T]):
    """Declares an attribute of an actor that a resource fills in, before the constructor runs."""

    def __init__(self, kind: Callable[[], Resource[T]], **options: Any) -> None:
        self.kind = kind
        self.options = options

    def __get__(self, actor: object, owner: type) -> T:
        if actor is None:
            return self  # type: ignore[return-value]
        raise ConfigError(f"Start {owner.__name__} with as_service() or as_actor(), not by calling it.")


class Resources:
    """The resources that one actor class declares."""

    def __init__(self, actor_class: type) -> None:
        members = {
            name: value for base in reversed(actor_class.__mro__) for name, value in vars(base).items()
        }
        self._declared = {name: value for name, value in members.items() if isinstance(value, Given)}
        self._by_kind: dict[Callable[[], Resource[Any]], Resource[Any]] = {}

    def share_with(self, others: Iterable["Resources"]) -> None:
        """Take those that the job's other services have already, and build the rest."""
        existing = {kind: resource for other in others for kind, resource in other._by_kind.items()}
        self._by_kind = {
            each.kind: existing.get(each.kind) or each.kind() for each in self._declared.values()
        }

    def loans(self, replicas: list[Replica]) -> dict[str, AbstractAsyncContextManager[Any]]:
        """For each declared attribute, the context that gives its value."""
        declared = self._declared.items()
        return {name: self._by_kind[each.kind].lend(replicas, **each.options) for name, each in declared}

    def bind(self, function: Callable[..., T]) -> Callable[..., T]:
        """If `function` is a method of one of the resources, bind it to that."""
        for resource in self._by_kind.values():
            if function in vars(type(resource)).values():
                return functools.partial(function, resource)
        return function
