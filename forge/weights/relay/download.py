"""Fetch the buckets that one of the trainer's hosts wrote, from it or from the hosts that came before.

Hosts form a chain in the order in which they ask the source, and each passes a bucket on as soon as it has
verified it. So a bucket leaves the source once. A host waits only for earlier ones, so never in a circle.
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from urllib.parse import urlsplit

import numpy as np

from forge.errors import WeightsError
from forge.util.logging import get_logger
from forge.weights import delta
from forge.weights.buckets import as_bytes, checksum
from forge.weights.manifest import Bucket
from forge.weights.relay.images import Image
from forge.weights.relay.wire import Connection

logger = get_logger(__name__)

PEER_SECONDS = 10.0
"""The silence after which a host is passed over for the one before it."""
SOURCE_SECONDS = 60.0
"""The silence after which the source counts as lost."""
_STREAMS = 4  # one connection is limited by one core


class Download:
    def __init__(self, image: Image, push: str, source: str, buckets: list[Bucket]) -> None:
        self._image = image
        self._push = push
        self._source = source
        self._queue = deque(buckets)
        self._chain: list[str] = []
        self._sizes: list[int] = []

    def run(self, own_url: str) -> int:
        """Fill the image, and return the bytes that it took."""
        try:
            with closing(Connection.open(self._source, SOURCE_SECONDS)) as source:
                self._chain = source.ask("follow", push=self._push, url=own_url)["before"]
            with ThreadPoolExecutor(_STREAMS) as threads:
                for stream in [threads.submit(self._stream) for _ in range(_STREAMS)]:
                    stream.result()
        except OSError as error:
            host = urlsplit(self._source).hostname
            raise WeightsError(f"The trainer's host {host} doesn't answer ({error})") from error
        return sum(self._sizes)

    def _stream(self) -> None:
        for peer in reversed(self._chain):
            try:
                return self._drain(peer, PEER_SECONDS)
            except (OSError, WeightsError) as error:
                logger.debug("Passing over %s for weights: %s", urlsplit(peer).hostname, error)
        return self._drain(self._source, SOURCE_SECONDS)

    def _drain(self, url: str, timeout: float) -> None:
        """Fetch buckets from one relay until none are left. The one that fails goes back in the queue."""
        with ExitStack() as stack:
            connection = None
            while bucket := self._next():
                try:
                    connection = connection or stack.enter_context(closing(Connection.open(url, timeout)))
                    self._fetch(connection, bucket)
                except BaseException:
                    self._queue.appendleft(bucket)
                    raise

    def _next(self) -> Bucket | None:
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def _fetch(self, connection: Connection, bucket: Bucket) -> None:
        has_base = bucket.base is not None and self._image.holds(bucket) == bucket.base
        reply = connection.ask("get", push=self._push, bucket=asdict(bucket), has_base=has_base)
        change = connection.read(reply["delta_size"])
        self._sizes.append(len(change) or bucket.size)
        place = self._image.open(bucket)
        try:
            if change:
                delta.apply(np.asarray(place), change)
            else:
                connection.read_into(place)
            if checksum(as_bytes(place)) != bucket.checksum:
                raise ValueError(f"The bucket at byte {bucket.offset} fails its checksum")
        except ValueError as error:
            if not change:
                raise WeightsError(str(error)) from None
            logger.warning("A delta is unusable (%s), so its bucket is fetched whole.", error)
            return self._fetch(connection, bucket)
        return self._image.add(bucket, change)
