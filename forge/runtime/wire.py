"""How a call's value or error travels back to its caller."""

import functools
import pickle
import traceback
from typing import Any

from forge.errors import ActorBrokenError, ForgeError, RemoteError
from forge.util.pickling import dumps

PickledReply = tuple[bool, bytes]
"""Whether the call succeeded, and its pickled value or error."""

END_OF_STREAM: PickledReply = True, dumps(())
"""A generator's reply once it has no more items. An item comes in a tuple."""

_BROKEN = b"broken:"  # no pickle begins like this


def failure(error: BaseException) -> PickledReply:
    """The reply for an error. It has only a class and text, because an exception may not survive pickling."""
    if isinstance(error, ActorBrokenError):
        return False, _BROKEN + str(error).encode()
    kind = type(error)
    if not isinstance(error, ForgeError):
        kind = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return False, dumps((kind, type(error).__name__, str(error), trace))


def broken_reason(reply: PickledReply) -> str | None:
    """The message, if the call raised `ActorBrokenError`. Such a reply is not for `unwrap`."""
    return reply[1].removeprefix(_BROKEN).decode() if reply[1].startswith(_BROKEN) else None


def unwrap(reply: PickledReply, where: str) -> Any:
    """The reply's value, or raise its error. `where` names the call and the process."""
    succeeded, body = reply
    if succeeded:
        return pickle.loads(body)
    kind, name, message, trace = pickle.loads(body)
    if not issubclass(kind, ForgeError):
        raise _remote_error(kind)(f"{where} raised {name}: {message}\n\n{trace}")
    error = kind.__new__(kind, message)  # a subclass's constructor may want other arguments
    error.add_note(f"Raised by {where}:\n{trace}")
    raise error


@functools.cache
def _remote_error(builtin: type[BaseException]) -> type[RemoteError]:
    """A `RemoteError` that `except builtin` catches too."""
    if issubclass(builtin, UnicodeError):
        builtin = UnicodeError  # its subclasses can't be built from a message
    special = (StopIteration, StopAsyncIteration, ExceptionGroup)
    if builtin is Exception or not issubclass(builtin, Exception) or issubclass(builtin, special):
        return RemoteError
    members = {"__module__": RemoteError.__module__, "__str__": Exception.__str__}
    return type("RemoteError", (RemoteError, builtin), members)
