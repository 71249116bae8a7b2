"""Where buckets lie. On several hosts that is a volume: a store of its own on each of the trainer's hosts."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NoReturn

from forge.errors import WeightsError
from forge.weights.catalog import Catalog, Key
from forge.weights.region import host_id

_STARTUP = 300.0  # seconds that a push waits for its host's volume
_POLL_SECONDS = 0.1
_WATCH_SECONDS = 1


class Volumes:
    """A run's volumes, by name. The name None stands for the run's own store."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def register(self, name: str, url: str) -> None:
        """Announce a volume on this host."""
        await self._catalog.put(Key("volume", name, host_id()), url.encode())

    async def forget(self, name: str) -> None:
        """Withdraw a volume, so that reading from it fails at once instead of waiting for a lost host."""
        for key in await self._catalog.keys():
            if key[:2] == ("volume", name):
                await self._catalog.delete(key)

    async def nearest(self) -> str | None:
        """The name of the volume that this process writes to."""
        if not self._catalog.address.several_hosts:
            return None
        for _ in range(math.ceil(_STARTUP / _POLL_SECONDS)):  # counted, so that a suspension uses up none
            for key in await self._catalog.keys():
                if key.kind == "volume" and key.name == host_id():
                    return key.subject
            await asyncio.sleep(_POLL_SECONDS)
        raise WeightsError(
            f"No weight volume has started on the trainer's host in {_STARTUP:.0f} s. "
            "The driver's log says why."
        )

    async def open(self, name: str | None) -> Catalog:
        if name is None:
            return self._catalog
        for key in await self._catalog.keys():
            if key[:2] == ("volume", name):
                url = str(await self._catalog.get(key), "utf-8")
                return Catalog(replace(self._catalog.address, url=url))
        raise WeightsError("It was lost with the host or the process that stored it. Push the weights again")

    async def watch(self, names: Iterable[str | None]) -> NoReturn:
        """Raise as soon as one of these volumes is forgotten, minutes before a transfer from it would."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for name in names:
                await self.open(name)
