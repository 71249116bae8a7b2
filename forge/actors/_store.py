"""The driver's weight store. It lives for as long as any Generator or RLTrainer does."""

import asyncio
import importlib.util
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from forge.actors._volumes import VolumeKeeper
from forge.controller.options import Options
from forge.runtime.cluster import driver_address, job_has_several_hosts, runtime_name
from forge.runtime.loop import in_background
from forge.util.logging import get_logger
from forge.util.tasks import to_the_end
from forge.weights.catalog import Catalog, checked_version, missing
from forge.weights.store import torchstore
from forge.weights.store.address import hosted, serving
from forge.weights.store.compat import repair_torchstore

logger = get_logger(__name__)

repair_torchstore()  # users call `torchstore.initialize` themselves, before any of our code runs


class _SharedStore:
    """Opened by its first user and closed by its last, on the control loop."""

    def __init__(self) -> None:
        self.catalog: Catalog | None = None
        self.volumes: VolumeKeeper
        self._users = 0
        self._lock = asyncio.Lock()
        self._stack = AsyncExitStack()

    async def join(self) -> Catalog:
        async with self._lock:
            if self.catalog is None:
                self.catalog = await self._open()
            self._users += 1
            return self.catalog

    async def leave(self) -> None:
        async with self._lock:
            self._users -= 1
            if not self._users:
                self.catalog = None
                await self._stack.aclose()

    async def _open(self) -> Catalog:
        async with AsyncExitStack() as stack:
            if obstacle := _obstacle_to_torchstore():
                logger.info("Weights use Forge's built-in store, because %s.", obstacle)
            if obstacle or not (url := await torchstore.callers_store()):
                store = serving(not obstacle, torchstore.DRIVERS_STORE, driver_address())
                url = await stack.enter_async_context(store)
            catalog = Catalog(stack.enter_context(hosted(url, job_has_several_hosts())))
            stack.push_async_callback(catalog.clear)
            self.volumes = VolumeKeeper(catalog)
            stack.push_async_callback(self.volumes.close)
            self._stack = stack.pop_all()
        return catalog


_store = _SharedStore()


def _obstacle_to_torchstore() -> str | None:
    if runtime_name() != "monarch":
        return f"torchstore doesn't run on the {runtime_name()} runtime"
    return None if importlib.util.find_spec("torchstore") else "torchstore isn't installed"


@asynccontextmanager
async def weight_store(options: Options, *, publishes: bool) -> AsyncIterator[dict[str, str]]:
    """Keep the store open for one actor or service. Gives the environment that leads its ranks there."""
    catalog = await _store.join()
    needs_volumes = publishes and catalog.address.several_hosts
    following = in_background(_store.volumes.follow(options)) if needs_volumes else None
    try:
        yield catalog.address.environ()
    finally:
        if following:
            following.cancel()
        await to_the_end(_store.leave())


@asynccontextmanager
async def pin(version: int) -> AsyncIterator[None]:
    """Keep a version whether or not any replica is alive. Raises WeightsError if it doesn't exist."""
    catalog = _store.catalog
    if catalog is None:
        raise missing(checked_version(version), [])
    async with catalog.using(version, "pin"):
        yield
