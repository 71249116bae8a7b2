"""A reader's own copy of an image that came from elsewhere."""

import asyncio

import torch

from forge.errors import WeightsError
from forge.weights.buckets import as_bytes, checksum
from forge.weights.manifest import Bucket, Manifest
from forge.weights.region import Region, SharedFile


class Staging:
    """The copy, kept between fetches as the base for the next delta. The host's processes can map it."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.bytes_fetched = 0
        self._region: Region | None = None
        self._checksums: dict[tuple[int, int], str] = {}

    def prepare(self, manifest: Manifest) -> Region:
        if self._region is None or self._region.size != manifest.size:
            self.close()
            self._region = Region(SharedFile.create(manifest.size), 0, manifest.size)
        spans = {(bucket.offset, bucket.size) for bucket in manifest.buckets}
        self._checksums = {span: held for span, held in self._checksums.items() if span in spans}
        return self._region

    def holds(self, bucket: Bucket) -> str | None:
        """The checksum of what now lies in a bucket's place."""
        return self._checksums.get((bucket.offset, bucket.size))

    def open(self, bucket: Bucket) -> torch.Tensor:
        """A bucket's place, for writing. It counts as unknown until it is verified."""
        self._checksums.pop((bucket.offset, bucket.size), None)
        return self._bytes(bucket)

    def verify(self, bucket: Bucket) -> None:
        if checksum(self._bytes(bucket)) != bucket.checksum:
            raise WeightsError(f"The bucket at byte {bucket.offset} fails its checksum")
        self._checksums[bucket.offset, bucket.size] = bucket.checksum

    def close(self) -> None:
        if self._region:
            self._region.file.close()
        self._region, self._checksums = None, {}

    def _bytes(self, bucket: Bucket) -> torch.Tensor:
        assert self._region
        return as_bytes(self._region.map())[bucket.offset : bucket.offset + bucket.size]
