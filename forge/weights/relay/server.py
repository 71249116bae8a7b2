"""The relay's server. It answers from threads, which copy bytes in parallel and need no event loop."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

from forge.errors import WeightsError
from forge.weights.manifest import Bucket
from forge.weights.relay.download import SOURCE_SECONDS, Download
from forge.weights.relay.images import Images
from forge.weights.relay.wire import Connection
from forge.weights.store.builtin import Listener
from forge.weights.volumes import LOST

_HEARTBEAT_SECONDS = 1.0


class Relay:
    """One host's relay. Only a caller that has its `url`, which holds a secret, is answered."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._images = Images()
        self._listener = Listener(host, self._answer)
        self.url = self._listener.url

    def close(self) -> None:
        self._listener.close()
        self._images.close()

    def _answer(self, connected: socket.socket) -> None:
        # A caller's images are released before its connection closes, however the caller ends.
        with ExitStack() as held:
            _Session(Connection(connected), self._images, held, self.url).serve()


class _Session:
    """The requests of one connection."""

    def __init__(self, connection: Connection, images: Images, held: ExitStack, own_url: str) -> None:
        self._connection = connection
        self._images = images
        self._held = held
        self._own_url = own_url

    def serve(self) -> None:
        verbs: dict[str, Any] = {
            "reserve": self._reserve,
            "wrote": self._wrote,
            "keep": self._keep,
            "read": self._read,
            "follow": self._follow,
            "get": self._get,
        }
        while True:
            self._connection.socket.settimeout(None)  # a suspended reader keeps its image
            request = self._connection.receive()
            try:
                verbs[request.pop("verb")](**request)
            except WeightsError as error:
                self._connection.send({"error": str(error)})

    def _reserve(self, push: str, size: int, previous: str | None) -> None:
        """Give a trainer's rank the memory to write a push into, and that of the push before."""
        base = None
        if previous:
            with suppress(WeightsError):  # another host wrote it
                base = asdict(self._held.enter_context(self._images.use(previous)).region)
        image = self._held.enter_context(self._images.use(push, size))
        with image.filling():
            if not image.is_source:
                image.keep_only([])
                image.is_source = True
        self._connection.send({"region": asdict(image.region), "base": base})

    def _wrote(self, push: str, buckets: list[dict[str, Any]], delta_sizes: list[int]) -> None:
        """Record the buckets that a trainer's rank has written. Their deltas follow the request."""
        with self._images.use(push) as image:
            for fields, size in zip(buckets, delta_sizes, strict=True):
                image.add(Bucket(**fields), self._connection.read(size))
        self._connection.send({})

    def _keep(self, pushes: list[str]) -> None:
        self._images.keep_sources(pushes)
        self._connection.send({})

    def _read(self, push: str, size: int, buckets: list[dict[str, Any]], sources: dict[str, str]) -> None:
        """Give a generator's rank a whole image. The first rank to ask has it fetched, and the rest wait."""
        image = self._held.enter_context(self._images.use(push, size))
        wanted = [Bucket(**fields) for fields in buckets]
        with image.filling():
            image.keep_only(wanted)
            stale: dict[str | None, list[Bucket]] = {}
            for bucket in wanted:
                if image.holds(bucket) != bucket.checksum:
                    stale.setdefault(bucket.volume, []).append(bucket)
            if not stale.keys() <= sources.keys():
                raise WeightsError(LOST)
            downloads = [Download(image, push, sources[str(name)], its) for name, its in stale.items()]
            # All at once: hosts may stand in another order in each source's chain.
            with ThreadPoolExecutor(len(downloads) or 1) as threads:
                fetched = sum(threads.map(lambda download: download.run(self._own_url), downloads))
        self._connection.send({"region": asdict(image.region), "fetched": fetched})

    def _follow(self, push: str, url: str) -> None:
        """Add a relay to the chain of those that fetch a push, and name the ones before it."""
        with self._images.use(push) as image:
            if not image.is_source:
                raise WeightsError(LOST)
            if url not in image.followers:
                image.followers.append(url)
            self._connection.send({"before": image.followers[: image.followers.index(url)]})

    def _get(self, push: str, bucket: dict[str, Any], has_base: bool) -> None:
        """Send another relay a bucket or its delta, as soon as it is here."""
        wanted = Bucket(**bucket)
        self._connection.socket.settimeout(SOURCE_SECONDS)
        with self._images.use(push) as image:
            while not image.wait(wanted, _HEARTBEAT_SECONDS):
                self._connection.send({"waiting": True})
            if image.holds(wanted) != wanted.checksum:
                raise WeightsError(LOST)
            change = image.deltas.get(wanted.offset, b"") if has_base else b""
            self._connection.send({"delta_size": len(change)}, change)
            if not change:
                with open(image.region.file.fd, "rb", buffering=0, closefd=False) as file:
                    self._connection.socket.sendfile(file, wanted.offset, wanted.size)
