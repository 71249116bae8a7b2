"""How a run's processes find its store, and what the process that hosts the run keeps open for them."""

import os
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from forge.runtime.cluster import driver_address
from forge.weights.region import SHM, SharedFile
from forge.weights.store import torchstore
from forge.weights.store.builtin import StoreClient, StoreServer


class Store(Protocol):
    """Keys are dot-separated. A put is all or nothing. A store that doesn't answer raises WeightsError."""

    async def put(self, key: str, value: bytes | memoryview) -> None: ...

    async def get(self, key: str) -> memoryview:
        """Return a key's value, or raise KeyError."""

    async def delete(self, key: str) -> None:
        """Remove a key, if it exists."""

    async def keys(self, prefix: str) -> list[str]:
        """List the keys that begin with these whole parts."""


def connect(url: str) -> Store:
    return torchstore.TorchStore(url) if url.startswith(torchstore.SCHEME) else StoreClient(url)


@dataclass(frozen=True)
class StoreAddress:
    """All that a `Publisher` or `Fetcher` needs to join a run. It can be sent to another process."""

    url: str
    """`torchstore://NAME` or `tcp://:SECRET@HOST:PORT`."""
    claims_url: str
    """A built-in store for pins, leases and the like, which answers far sooner than torchstore."""
    run: str
    """Begins every key and names every folder, so that two runs never collide."""
    arena: SharedFile | None
    """The shared memory that holds versions. It belongs to the host process, so they outlive the trainer."""
    ledger: SharedFile
    """Lists the folders to delete at the end, by when a caller's torchstore may be gone."""
    several_hosts: bool = False
    """If so, shared memory can't reach every reader, and each of the trainer's hosts has a volume."""

    @property
    def is_torchstore(self) -> bool:
        return self.url.startswith(torchstore.SCHEME)

    def delete_at_the_end(self, folder: str) -> None:
        with self.ledger.open() as fd:
            os.lseek(fd, 0, os.SEEK_END)
            os.write(fd, os.fsencode(folder) + b"\0")


@asynccontextmanager
async def serving(use_torchstore: bool, name: str, host: str = "127.0.0.1") -> AsyncIterator[str]:
    """Run a store in this process and give its URL. A torchstore has a `name`; the built-in one a `host`."""
    if use_torchstore:
        async with torchstore.started(name) as url:
            yield url
    else:
        with closing(StoreServer(host)) as server:
            yield server.url


@contextmanager
def hosted(url: str, several_hosts: bool = False) -> Iterator[StoreAddress]:
    """Begin a run on the store at `url`. Leaving frees its shared memory and its folders."""
    claims = None
    if url.startswith(torchstore.SCHEME):
        claims = StoreServer(driver_address() if several_hosts else "127.0.0.1")
    run, arena, ledger = f"forge-{secrets.token_hex(6)}", None, SharedFile.create()
    with suppress(OSError):  # without /dev/shm, pushes go through the store
        arena = SharedFile.create(folder=SHM)
    try:
        yield StoreAddress(url, claims.url if claims else url, run, arena, ledger, several_hosts)
    finally:
        if claims:
            claims.close()
        for folder in os.pread(ledger.fd, os.fstat(ledger.fd).st_size, 0).split(b"\0")[:-1]:
            shutil.rmtree(folder, ignore_errors=True)
        ledger.close()
        if arena:
            arena.close()
