"""Every private name of Monarch's that Forge uses."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class Decorated(NamedTuple):
    function: Callable[..., Any]
    concurrent: bool


def undecorate(member: Any) -> Decorated | None:
    """What lies under one of Monarch's endpoint decorators; None for anything else."""
    module = sys.modules.get("monarch._src.actor.endpoint")  # absent where nobody has used them
    if module is None or not isinstance(member, module.EndpointProperty):
        return None
    concurrent = getattr(member._method, "_monarch_concurrent_endpoint_wrapper", False)
    return Decorated(member._method.__wrapped__ if concurrent else member._method, concurrent)


def next_message(receiver: Any) -> asyncio.Future[Any]:
    """A channel's next message, to `decode()`. Unlike `recv`, this runs no Python on Monarch's threads."""
    return receiver._receiver.recv_task().spawn_handle().as_asyncio()


def reread_environment() -> None:
    """Apply Monarch's environment variables, which include settings that `configure` has no key for."""
    from monarch._rust_bindings.monarch_hyperactor.config import reload_config_from_env

    reload_config_from_env()
