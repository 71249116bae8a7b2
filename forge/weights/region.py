"""Shared memory with no name, which the kernel frees with its last user however that process ends."""

import ctypes
import functools
import hashlib
import mmap
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from forge.errors import WeightsError

SHM = "/dev/shm"
PAGE = mmap.ALLOCATIONGRANULARITY
_HUGE_PAGE = 2**21

# Python's mmap can't choose an address, and its madvise holds the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@functools.cache
def host_id() -> str:
    """An id that two processes share exactly when they share a kernel, process ids and /dev/shm."""
    try:
        facts = [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
        facts.append(str(os.stat(SHM).st_dev))
    except OSError:
        facts = [socket.gethostname()]
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class SharedFile:
    """An open file of one process. The same user's other processes reach it through /proc."""

    host: str
    pid: int
    fd: int
    inode: int

    @classmethod
    def create(cls, size: int = 0, folder: str | None = None) -> "SharedFile":
        """Make a file with no name. Without a folder it is plain memory, which /dev/shm doesn't limit."""
        if folder is None and hasattr(os, "memfd_create"):
            fd = os.memfd_create("forge-weights")
            os.fchmod(fd, 0o600)
        else:
            with tempfile.TemporaryFile(dir=folder) as file:
                fd = os.dup(file.fileno())
        os.ftruncate(fd, size)
        return cls(host_id(), os.getpid(), fd, os.fstat(fd).st_ino)

    @contextmanager
    def open(self) -> Iterator[int]:
        if self.host != host_id():
            raise WeightsError("The shared memory is on another host")
        try:
            mine = self.pid == os.getpid()
            fd = os.dup(self.fd) if mine else os.open(f"/proc/{self.pid}/fd/{self.fd}", os.O_RDWR)
        except OSError as error:
            raise WeightsError(f"Process {self.pid}'s shared memory is out of reach ({error})") from None
        try:
            if os.fstat(fd).st_ino != self.inode:  # descriptor numbers are reused
                raise WeightsError(f"Process {self.pid} has closed its shared memory")
            yield fd
        finally:
            os.close(fd)

    def is_reachable(self) -> bool:
        with suppress(WeightsError), self.open():
            return True
        return False

    def close(self) -> None:
        """Close the file. Only the process that created it may."""
        Region.map.cache_clear()
        os.close(self.fd)

    def release(self, start: int, stop: int | None = None) -> None:
        """Give pages back to the system, even if other processes have them mapped."""
        with self.open() as fd:
            end = os.fstat(fd).st_size
            stop = end if stop is None else min(stop, end)
            if stop > start:
                with mmap.mmap(fd, stop - start, offset=start) as pages, suppress(AttributeError):
                    pages.madvise(mmap.MADV_REMOVE)  # only Linux has it


@dataclass(frozen=True)
class Region:
    """The part of a shared file that holds one version."""

    file: SharedFile
    offset: int
    size: int

    # A fresh mapping faults on every page, which costs many times more than the copy that follows.
    @functools.lru_cache(maxsize=8)  # noqa: B019
    def map(self) -> memoryview:
        """Map the region at an address that suits huge pages: aligned as its offset in the file is."""
        space = memoryview(mmap.mmap(-1, self.size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE))
        memory = space[(self.offset - _address(space)) % _HUGE_PAGE :][: self.size]
        address, access = _address(memory), mmap.PROT_READ | mmap.PROT_WRITE
        with self.file.open() as fd:
            if (
                _libc.mmap(address, self.size, access, mmap.MAP_SHARED | _MAP_FIXED, fd, self.offset)
                != address
            ):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return memory  # `space` unmaps it

    def allocate(self, start: int, size: int) -> None:
        """Give a stretch its pages, keeping what it holds. Without room, raise OSError instead of a SIGBUS.

        Huge pages make copies faster, and spare every process that maps them most of its page faults.
        """
        first, stop = self.offset + start // PAGE * PAGE, self.offset + start + size
        with self.file.open() as fd:
            before = os.fstat(fd).st_blocks
            for offset in range(first, stop, _HUGE_PAGE):
                os.posix_fallocate(fd, offset, PAGE)  # the kernel makes a huge page only around a small one
            if is_new := os.fstat(fd).st_blocks > before:
                os.posix_fallocate(fd, stop - 1, 1)  # a huge page can't lie past the file's end
                self._advise(_MADV_COLLAPSE, first, stop)
            os.posix_fallocate(fd, first, stop - first)
        if is_new:
            self._advise(_MADV_POPULATE_WRITE, first, stop)

    def _advise(self, advice: int, start: int, stop: int) -> None:
        """Advice only affects speed, so a kernel that is too old or short of huge pages may refuse it."""
        _libc.madvise(_address(self.map()) + start - self.offset, stop - start, advice)


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
