"""What each rank knows about its mesh, and how arguments are spread over it."""

import os
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from monarch.actor import default_bootstrap_cmd

from forge.controller import ForgeActor, endpoint
from forge.errors import ConfigError
from forge.runtime import DistGlobalInfo, DistRankInfo
from forge.runtime import monarch as monarch_runtime
from tests.unit_tests.controller.toys import Toy, reaches, strike

VARIABLES = ["WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"]


class Early(Toy):
    def __init__(self):
        super().__init__()
        self.value = {name: os.environ[name] for name in VARIABLES}


class Sharded(ForgeActor):
    def __init__(self, tp_size=1):
        pass

    @classmethod
    def tensor_parallel_size(cls, arguments):
        return arguments["tp_size"]

    @endpoint
    def place(self):
        return self.rank_info, self.global_info

    @endpoint(dispatch="per_rank")
    def label(self, item, suffix=""):
        return f"{self.rank}:{item}{suffix}"

    @endpoint(dispatch="batch")
    def echo(self, batch):
        return batch

    @endpoint(dispatch="batch", cost=len)
    def balance(self, words):
        return [self.rank] * len(words)


async def test_the_environment_is_ready_before_the_constructor_and_fresh_for_each_mesh(separate):
    service = await Early.options(procs=2, num_replicas=2).as_service()
    await strike(service, signal.SIGKILL)
    before = await reaches(service, state=["healthy"] * 2, restarts=[1, 0])

    masters = await service.run.fanout(lambda actor: actor.get_master_addr_port())
    for environments, master in zip(await service.get.fanout(), masters, strict=True):
        assert master[0] == master[1]
        for rank, environment in environments.items():
            expected = [2, rank, 2, rank, "127.0.0.1", master[0][1]]
            assert environment == dict(zip(VARIABLES, map(str, expected), strict=True))
    assert len({status["value"]["MASTER_PORT"] for status in before}) == 2


async def test_init_process_group_needs_no_arguments(separate):
    def sum_of_ranks(actor):
        import torch
        import torch.distributed as dist

        dist.init_process_group()
        total = torch.tensor(actor.rank + 1)
        dist.all_reduce(total)
        return total.item()

    actor = await Toy.options(procs=2).as_actor()
    assert await actor.run.call(sum_of_ranks) == {0: 3, 1: 3}


async def test_dispatch_over_data_and_tensor_parallel_ranks(runtime):
    actor = await Sharded.options(procs=4).as_actor(tp_size=2)
    assert await actor.place.call() == {
        rank: (DistRankInfo(rank % 2, rank // 2, 0), DistGlobalInfo(2, 2, 1)) for rank in range(4)
    }
    assert await actor.label.call_one("abcd", suffix="!") == ["0:a!", "1:b!", "2:c!", "3:d!"]
    assert await actor.echo.call([1, 2, 3, 4]) == {0: [1, 2], 1: [1, 2], 2: [3, 4], 3: [3, 4]}
    for size in (0, 1, 2, 5):
        assert await actor.echo.call_one(batch=list(range(size))) == list(range(size))

    def tag(actor, shard):
        return [(actor.rank, item) for item in shard]

    assert await actor.execute_with_func_generator(tag, ["a", "b"]) == [(0, "a"), (2, "b")]


async def test_a_service_runs_a_function_on_one_replica(runtime):
    service = await Toy.options(procs=2).as_service()
    doubled = await service.execute_with_func_generator(lambda _, shard: [2 * n for n in shard], [1, 2, 3])
    assert doubled == [2, 4, 6]


@pytest.mark.parametrize("size", [0, 1, 2, 3, 7])
async def test_batches_of_any_kind_and_length_come_back_in_order(in_process, size):
    import torch

    actor = await Sharded.options(procs=3).as_actor()
    ids = torch.arange(size * 2).view(size, 2)
    back = await actor.echo.call_one({"ids": ids, "more": {"array": ids.numpy(), "text": ["x"] * size}})
    assert torch.equal(back["ids"], ids)
    assert np.array_equal(back["more"]["array"], ids.numpy())
    assert back["more"]["text"] == ["x"] * size


async def test_a_batch_is_split_by_cost(in_process):
    actor = await Sharded.options(procs=2).as_actor()
    assert await actor.balance.call_one(["aaaa", "b", "c", "d", "e"]) == [0, 1, 1, 1, 1]
    assert await actor.balance.call_one(["", "", "", ""]) == [0, 0, 1, 1]


async def test_arguments_that_cannot_be_spread_are_refused(in_process):
    with pytest.raises(ConfigError, match="not a multiple of its tensor-parallel size"):
        await Sharded.options(procs=3).as_actor(tp_size=2)
    actor = await Sharded.options(procs=2).as_actor()
    with pytest.raises(ConfigError, match="one item for each of 2 ranks, not 3"):
        await actor.label.call("abc")
    with pytest.raises(ConfigError, match="equally long"):
        await actor.echo.call({"a": [1, 2], "b": [1]})
    with pytest.raises(ConfigError, match="A batch is a list, a tensor or a dict of them, not int"):
        await actor.echo.call(7)
    with pytest.raises(ConfigError, match="needs its first argument"):
        await actor.echo.call()


async def test_the_drivers_settings_reach_a_rank_before_its_libraries_load(use_runtime, monkeypatch):
    """As on another host, the process starts with other values."""
    use_runtime("monarch")
    names = [
        "NCCL_DEBUG_SUBSYS",
        "PYTORCH_NO_NVML",
        "HF_HUB_ETAG_TIMEOUT",
        "VLLM_NO_USAGE_STATS",
        "UNRELATED",
    ]
    bare = default_bootstrap_cmd().with_env(dict.fromkeys(names, "0"))
    monkeypatch.setattr(
        monarch_runtime, "default_bootstrap_cmd", lambda: SimpleNamespace(with_env=lambda env: bare)
    )
    for name in names:
        monkeypatch.setenv(name, "1")

    def surroundings(_):
        return [os.environ.get(name) for name in names], {"torch", "huggingface_hub"} & set(sys.modules)

    values, loaded = await (await Toy.as_actor()).run.call_one(surroundings)
    assert values == ["1", "1", "1", "1", "0"] and not loaded
