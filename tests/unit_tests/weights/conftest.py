import multiprocessing.forkserver
import multiprocessing.resource_tracker
from contextlib import AsyncExitStack

import pytest

from forge.weights.fetcher import Fetcher
from forge.weights.publisher import Publisher
from forge.weights.store import torchstore
from forge.weights.store.address import hosted
from tests.stores import local_store
from tests.unit_tests.weights.support import processes


@pytest.fixture(scope="module", autouse=True)
def _quick_processes():
    """Children are forked from a server that has imported torch already. Other tests never see it."""
    processes.set_forkserver_preload(["torch.distributed.checkpoint", "forge.weights.publisher", "pytest"])
    yield
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    multiprocessing.forkserver._forkserver._stop()
    multiprocessing.resource_tracker._resource_tracker._stop()


@pytest.fixture
async def store(request):
    """The built-in store, or a real torchstore for a test that asks for it."""
    if getattr(request, "param", "built-in") == "built-in":
        async with local_store() as address:
            yield address
    else:
        async with torchstore.started("Tests") as url:
            with hosted(url) as address:
                yield address


@pytest.fixture(params=["shm", "torchstore", "dcp"])
def carrier(request):
    return request.param


@pytest.fixture
def options(store, carrier, tmp_path):
    return {"store": store, "carrier": carrier, "dcp_path": tmp_path / "dcp", "bucket_mb": 1 / 64}


@pytest.fixture
async def make_publisher(options):
    async with AsyncExitStack() as stack:

        def make(**overrides):
            publisher = Publisher(**options | overrides)
            stack.push_async_callback(publisher.close)
            return publisher

        yield make


@pytest.fixture
def publisher(make_publisher):
    return make_publisher()


@pytest.fixture
async def fetcher(store):
    fetcher = Fetcher(store)
    yield fetcher
    await fetcher.close()
