"""The images in one host's shared memory, and when their memory may be reused."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from forge.errors import WeightsError
from forge.weights.manifest import Bucket
from forge.weights.region import Region, SharedFile
from forge.weights.volumes import LOST


class Image:
    """The memory for one push. Only the buckets that are written or fetched on this host take any."""

    def __init__(self, size: int) -> None:
        self.region = Region(SharedFile.create(size), 0, size)
        self.memory = self.region.map()
        self.users = 0
        self.is_source = False
        """Whether a trainer wrote it here, and still keeps it."""
        self.followers: list[str] = []
        """For a source, the relays that have come for it, in order."""
        self.deltas: dict[int, bytes] = {}  # by the bucket's offset
        self._checksums: dict[tuple[int, int], str] = {}
        self._changed = threading.Condition()
        self._filling = threading.Lock()

    def holds(self, bucket: Bucket) -> str | None:
        """The checksum of what now lies in a bucket's place."""
        return self._checksums.get((bucket.offset, bucket.size))

    def open(self, bucket: Bucket) -> memoryview:
        """A bucket's place, for writing. It counts as unknown until it is added."""
        self._checksums.pop((bucket.offset, bucket.size), None)
        self.region.allocate(bucket.offset, bucket.size)
        return self.memory[bucket.offset : bucket.offset + bucket.size]

    def add(self, bucket: Bucket, delta: bytes = b"") -> None:
        """Record that a bucket is in its place, with the delta that leads to it."""
        with self._changed:
            self.deltas[bucket.offset] = delta
            self._checksums[bucket.offset, bucket.size] = bucket.checksum
            self._changed.notify_all()

    def keep_only(self, buckets: list[Bucket]) -> None:
        """Forget the bytes that aren't cut into these buckets, since they are about to be overwritten."""
        with self._changed:
            spans = {(bucket.offset, bucket.size) for bucket in buckets}
            self._checksums = {span: held for span, held in self._checksums.items() if span in spans}

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Be the only one on this host to fetch buckets into the image."""
        try:
            with self._filling:
                yield
        finally:
            with self._changed:
                self._changed.notify_all()

    def wait(self, bucket: Bucket, seconds: float) -> bool:
        """Wait until the bucket is here, or is no longer on its way. Returns False if time ran out."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self.holds(bucket) == bucket.checksum or not self._filling.locked(), seconds
            )

    def free(self) -> None:
        self.region.file.release(0)  # ranks may still have it mapped
        self.region.file.close()


class Images:
    """A host's images, by push: the sources, those in use, and one spare.

    The spare is the last one used. The next push takes it over, with its pages and as the base for deltas.
    """

    def __init__(self) -> None:
        self._images: dict[str, Image] = {}  # the last one used comes last
        self._lock = threading.Lock()

    @contextmanager
    def use(self, push: str, size: int | None = None) -> Iterator[Image]:
        """Keep a push's image from being reused. With a `size`, make it if this host has none."""
        with self._lock:
            if push not in self._images:
                if size is None:
                    raise WeightsError(LOST)
                self._images[push] = self._recycle(size) or Image(size)
            image = self._images[push]
            image.users += 1
        try:
            yield image
        finally:
            with self._lock:
                image.users -= 1
                self._images[push] = self._images.pop(push)
                self._free(self._idle()[:-1])

    def keep_sources(self, pushes: Collection[str]) -> None:
        """Drop every other source."""
        with self._lock:
            for push, image in self._images.items():
                image.is_source &= push in pushes
            self._free(self._idle()[:-1])

    def close(self) -> None:
        self.keep_sources([])
        with self._lock:
            self._free(self._idle())

    def _idle(self) -> list[str]:
        return [push for push, image in self._images.items() if not (image.users or image.is_source)]

    def _free(self, pushes: list[str]) -> None:
        for push in pushes:
            self._images.pop(push).free()

    def _recycle(self, size: int) -> Image | None:
        self._free([push for push in self._idle() if self._images[push].region.size != size])
        for push in self._idle():
            image = self._images.pop(push)
            image.deltas, image.followers = {}, []
            return image
        return None
