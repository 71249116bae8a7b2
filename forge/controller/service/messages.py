"""A call on its way to a replica, and the answer on its way back."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forge.controller.endpoints import Endpoint
from forge.runtime.wire import Reply, unwrap


@dataclass
class Request:
    endpoint: Endpoint
    arguments: dict[int, bytes]
    """By rank."""
    hold: contextlib.AbstractAsyncContextManager[Any] | None = None
    on_reply: Callable[["Answer"], object] | None = None
    """Gets each rank's part of the answer as it arrives."""


@dataclass
class Answer:
    """A replica's replies, still pickled, in the order in which they came."""

    source: str
    replies: dict[int, Reply]

    @property
    def succeeded(self) -> bool:
        return all(succeeded for succeeded, _ in self.replies.values())

    def check(self) -> None:
        """Raise the first error, which any later ones probably follow from."""
        for rank, reply in self.replies.items():
            if not reply[0]:
                unwrap(reply, f"{self.source}, rank {rank},")

    def values(self) -> dict[int, Any]:
        self.check()
        return {rank: unwrap(self.replies[rank], self.source) for rank in sorted(self.replies)}
