import asyncio
import gc
import inspect
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch

from forge.errors import ConfigError, WeightsError
from forge.util.device import is_support_ipc
from forge.weights.stream import BucketedWeightReceiver, BucketedWeightSender, buffer, channel
from tests.unit_tests.weights.support import PATIENCE, bits, die, exit_code, random_tensors, start

KB = 1 / 1024


@pytest.fixture
def handle():
    """Whatever a test does with it, nothing is left behind."""
    with tempfile.TemporaryDirectory() as folder:  # pytest's own can be too long for a socket's name
        yield f"ipc://{folder}/weights.sock"
        assert not list(Path(folder).iterdir())


def receive(handle, device="cpu", use_shm=True):
    buckets = []
    BucketedWeightReceiver(handle, device, use_shm).receive_weights(buckets.append)
    return buckets


def assert_same(buckets, tensors):
    received = [(name, bits(tensor)) for bucket in buckets for name, tensor in bucket]
    assert received == [(name, bits(tensor)) for name, tensor in tensors.items()]


async def _send(handle, seeds, delay=0.0, device="cpu", use_shm=True):
    await asyncio.sleep(delay)
    for seed in seeds:
        pairs = ((name, tensor.to(device)) for name, tensor in random_tensors(seed).items())
        await BucketedWeightSender(handle, KB, use_shm).async_send_weights(pairs)


@pytest.mark.parametrize("first", ["sender", "receiver"])
async def test_streams_arrive_bit_for_bit_one_after_another(handle, first):
    sender = start(_send, handle, range(5), 0.3 * (first == "receiver"))
    while first == "sender" and not Path(handle[6:]).exists() and sender.is_alive():
        time.sleep(0.01)
    for seed in range(5):
        assert_same(receive(handle), random_tensors(seed))
    assert await exit_code(sender) == 0


async def stream(handle, pairs, callback=None):
    buckets = []
    receiving = asyncio.to_thread(BucketedWeightReceiver(handle).receive_weights, callback or buckets.append)
    sending = BucketedWeightSender(handle, KB).async_send_weights(pairs)
    return buckets, await asyncio.gather(sending, receiving, return_exceptions=True)


async def test_buckets_are_filled_in_order_and_a_source_may_be_reused(handle):
    async def pairs():
        scratch = torch.empty(1000)
        for name, size in zip("abcdef", [100, 100, 100, 1000, 3, 256], strict=True):
            yield name, scratch[:size].fill_(ord(name))

    buckets, outcomes = await stream(handle, pairs())
    assert outcomes == [None, None]
    assert ["".join(name for name, _ in bucket) for bucket in buckets] == ["ab", "c", "de", "f"]
    assert all((tensor == ord(name)).all() for bucket in buckets for name, tensor in bucket)


async def test_empty_streams_are_fine_and_leak_nothing(handle):
    counts = []
    for _ in range(5):
        assert await stream(handle, []) == ([], [None, None])
        gc.collect()
        counts.append(psutil.Process().num_fds())
    assert counts[-1] <= counts[0]


async def test_an_error_at_one_end_is_raised_at_both(handle):
    _, (sent, received) = await stream(handle, [("w", torch.ones(1))], callback=lambda _: 1 / 0)
    assert isinstance(received, ZeroDivisionError)
    assert isinstance(sent, WeightsError) and "receiver failed with ZeroDivisionError" in str(sent)
    _, (sent, received) = await stream(handle, (("w", torch.ones(300 // n)) for n in (1, 0)))
    assert isinstance(sent, ZeroDivisionError)
    assert isinstance(received, WeightsError) and "sender failed with ZeroDivisionError" in str(received)


async def _die_sending(handle):
    await BucketedWeightSender(handle, KB).async_send_weights(
        ("w", torch.ones(256)) if index < 5 else die() for index in range(9)
    )


def _die_receiving(handle):
    BucketedWeightReceiver(handle).receive_weights(lambda _: die())


async def test_a_killed_sender_is_noticed(handle):
    sender = start(_die_sending, handle)
    with pytest.raises(WeightsError, match="sender died"):
        receive(handle)
    assert await exit_code(sender) == -signal.SIGKILL


async def test_a_killed_receiver_is_noticed(handle):
    receiver = start(_die_receiving, handle)
    with pytest.raises(WeightsError, match="receiver died"):
        await _send(handle, [0])
    assert await exit_code(receiver) == -signal.SIGKILL


async def test_waiting_for_the_other_end_can_be_cancelled_and_times_out(handle, monkeypatch):
    sending = asyncio.create_task(_send(handle, [0]))
    async with asyncio.timeout(PATIENCE):
        while not Path(handle[6:]).exists():
            await asyncio.sleep(0.01)
    assert Path(handle[6:]).stat().st_mode & 0o077 == 0
    sending.cancel()
    with pytest.raises(asyncio.CancelledError):
        await sending
    monkeypatch.setattr(channel, "_START_SECONDS", 0.1)
    with pytest.raises(WeightsError, match="No receiver came"):
        await _send(handle, [0])
    with pytest.raises(WeightsError, match="No sender came"):
        receive(handle)
    with pytest.raises(WeightsError, match="A handle looks like"):
        receive("weights.sock")


def test_cuda_ipc_is_refused_without_a_gpu(handle):
    if is_support_ipc():
        pytest.skip("needs a machine with no GPU")
    with pytest.raises(ConfigError, match="use_shm=True"):
        BucketedWeightSender(handle, 1, use_shm=False)


def test_torch_still_describes_cuda_memory_as_expected():
    names = list(inspect.signature(buffer.rebuild_cuda_tensor).parameters)
    assert {position: names[position] for position in buffer.CUDA_FIELDS} == buffer.CUDA_FIELDS
    known = {"tensor_cls", "tensor_size", "tensor_stride", "storage_cls", "dtype", "storage_device"}
    assert set(names) - set(buffer.CUDA_FIELDS.values()) == known | {"requires_grad"}


@pytest.mark.gpu
@pytest.mark.parametrize("use_shm", [False, True])
async def test_cuda_tensors_arrive_on_the_device(handle, use_shm):
    sender = start(_send, handle, range(2), 0, "cuda", use_shm)
    for seed in range(2):
        buckets = receive(handle, "cuda", use_shm)
        assert all(tensor.is_cuda for bucket in buckets for _, tensor in bucket)
        assert_same(buckets, random_tensors(seed))
    assert await exit_code(sender) == 0
