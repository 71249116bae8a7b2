"""Tensors of every awkward kind, and real processes that start quickly."""

import asyncio
import inspect
import multiprocessing
import os
import random
import signal

import torch

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32, torch.float64),
]
PATIENCE = 120

processes = multiprocessing.get_context("forkserver")


def random_tensor(rng: random.Random) -> torch.Tensor:
    """Random bits, so NaNs too, in a shape that may be empty, scalar, permuted, strided or expanded."""
    dtype = rng.choice(DTYPES)
    shape = [rng.choice([0, 1, 1, 2, 3, 3, 7, 7, 19]) for _ in range(rng.randrange(4))]
    size = torch.Size(shape).numel() * dtype.itemsize
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    bits = torch.randint(
        2 if dtype == torch.bool else 256, [size + 8], dtype=torch.uint8, generator=generator
    )
    tensor = bits[8:].view(dtype).view(shape)
    if shape and rng.random() < 0.3:
        tensor = tensor[..., ::2]
    if rng.random() < 0.1:
        tensor = tensor.expand(3, *tensor.shape)
    return tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim)) if rng.random() < 0.4 else tensor


def random_tensors(seed, count=30):
    rng = random.Random(seed)
    return {f"layer.{i}": random_tensor(rng) for i in range(count)}


def weights(seed, rows=64):
    generator = torch.Generator().manual_seed(seed)
    return {f"w{i}": torch.randn(rows, 96, generator=generator).bfloat16() for i in range(3)}


def nudged(tensors, seed):
    """As after a training step: 3% of the values move to a neighbouring float."""
    generator = torch.Generator().manual_seed(seed)
    move = lambda t: (torch.rand(t.shape, generator=generator) < 0.03).short()  # noqa: E731
    return {name: (t.view(torch.int16) + move(t)).view(t.dtype) for name, t in tensors.items()}


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def assert_holds(snapshot, tensors):
    assert list(snapshot.specs) == list(tensors)
    for name, tensor in tensors.items():
        assert bits(snapshot.tensor(name)) == bits(tensor), name
        for dim, size in enumerate(tensor.shape):
            start, stop = size // 3, size - size // 4
            expected = tensor.narrow(dim, start, stop - start)
            assert bits(snapshot.slice(name, dim, start, stop)) == bits(expected), (name, dim)


async def assert_fetches(fetcher, version, tensors):
    async with fetcher.fetch(version) as snapshot:
        assert_holds(snapshot, tensors)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def start(function, *args):
    process = processes.Process(target=_run, args=(function, *args), daemon=True)
    process.start()
    return process


async def exit_code(process):
    await asyncio.to_thread(process.join, PATIENCE)
    process.kill()
    return process.exitcode


def _run(function, *args):
    torch.set_num_threads(1)
    result = function(*args)
    if inspect.iscoroutine(result):
        asyncio.run(result)
