"""Call a Monarch actor that isn't Forge's without growing its process.

Monarch opens a reply port for each call, and the actor that replies keeps a sequence number for each port for
ever: over a kilobyte a call. Here a port goes on to serve later calls.
"""

from typing import Any, Self

from monarch.actor import ActorError, Channel, send

_idle: list[tuple[Any, Any]] = []  # ports that no call is waiting on, each with its receiver


class PortReusingActor:
    """Stands in for a mesh of one actor. Its calls don't notice a death, so the actor must outlive them."""

    def __init__(self, mesh: Any) -> None:
        self._mesh = mesh

    def slice(self, **coordinates: int) -> Self:
        return self

    def __getattr__(self, name: str) -> "_Endpoint":
        return _Endpoint(getattr(self._mesh, name))


class _Endpoint:
    def __init__(self, endpoint: Any) -> None:
        self._endpoint = endpoint

    async def call_one(self, *args: Any, **kwargs: Any) -> Any:
        port, receiver = channel = _idle.pop() if _idle else Channel.open()
        port.return_undeliverable = False  # or a reply to a caller that has died would fail the actor
        send(self._endpoint, args, kwargs, port, selection="choose")
        try:
            result = await receiver.recv()
        except ActorError:
            # This is the actor's reply. After a cancellation one is yet to come, so the port is dropped.
            _idle.append(channel)
            raise
        _idle.append(channel)
        return result

    async def call(self, *args: Any, **kwargs: Any) -> None:
        """Call the actor for the effect alone."""
        await self.call_one(*args, **kwargs)
