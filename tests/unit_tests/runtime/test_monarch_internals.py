"""These fail when a release of Monarch moves one of the private names that Forge uses."""

import monarch.actor
import monarch.config

from forge.runtime.monarch import MonarchRuntime
from forge.runtime.monarch_internals import next_message, reread_environment, undecorate


def test_both_decorators_give_back_their_function():
    async def method(self): ...

    assert undecorate(monarch.actor.endpoint(method)) == (method, False)
    assert undecorate(monarch.actor.concurrent_endpoint(method)) == (method, True)
    assert undecorate(method) is None


async def test_a_channels_message_is_read():
    MonarchRuntime()  # configures Monarch before it starts
    port, receiver = monarch.actor.Channel.open()
    reading = next_message(receiver)
    port.send((7, b"reply"))
    assert (await reading).decode() == (7, b"reply")


def test_a_setting_is_taken_from_the_environment_after_the_import(monkeypatch):
    with monkeypatch.context() as changed:
        changed.setenv("HYPERACTOR_MESSAGE_DELIVERY_TIMEOUT", "37s")
        reread_environment()
        assert monarch.config.get_global_config()["message_delivery_timeout"] == "37s"
    reread_environment()
