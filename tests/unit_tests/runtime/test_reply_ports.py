import asyncio

import monarch.actor
import pytest

from forge.runtime import reply_ports
from forge.runtime.monarch import MonarchRuntime


class Echo(monarch.actor.Actor):
    @monarch.actor.endpoint
    async def echo(self, value, seconds=0):
        await asyncio.sleep(seconds)
        if value is None:
            raise KeyError("nothing")
        return value


async def test_a_port_serves_again_only_once_it_has_had_its_reply(monkeypatch):
    MonarchRuntime()  # configures Monarch before it starts
    monkeypatch.setattr(reply_ports, "_idle", [])
    mesh = monarch.actor.this_proc().spawn("echo", Echo)
    echo = reply_ports.PortReusingActor(mesh).echo.call_one
    assert await asyncio.gather(echo(1), echo(2)) == [1, 2]
    with pytest.raises(monarch.actor.ActorError, match="nothing"):
        await echo(None)
    assert len(reply_ports._idle) == 2

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(echo("late", 0.2), 0.05)
    assert [await echo(value) for value in range(3)] == [0, 1, 2]
    assert len(reply_ports._idle) == 1
    await mesh.stop()
