"""A process that imports slow modules once, and then forks ranks that begin with them loaded.

A runtime wants to launch each rank itself, and to see how it ends. So it is given the command of a tiny
proxy, which hands its environment and standard streams to the server, waits for the rank that the server
forks, and then ends in the same way. Server and proxy both run this file, which imports none of Forge.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

# Variables that take effect as a process starts or imports, which is too early for a fork to change them.
_READ_EARLY = (
    *("GLIBC_", "LANG", "LC_", "LD_", "MALLOC_", "PYTHON", "HOME", "XDG_", "FORGE_"),
    *("ATEN_", "DNNL_", "GOMP_", "KMP_", "MKL_", "OMP_", "ONEDNN_", "OPENBLAS_"),
    *("HF_", "PYTORCH_", "TORCH_", "TORCHDYNAMO_", "TRANSFORMERS_"),
)
_PR_SET_PDEATHSIG = 1


# The driver's end.


class ForkServer:
    """A server, which starts when it is first needed, and again if it has died. Its ranks die with it."""

    def __init__(self, modules: tuple[str, ...], env: Mapping[str, str]) -> None:
        self._modules, self._env = modules, env
        self._process: subprocess.Popen[bytes] | None = None
        self._name = ""

    def start(self) -> None:
        """Have the server begin its imports, and return at once."""
        with _lock:
            if self._process and self._process.poll() is None:
                return
            self.stop()
            self._name = f"forge-{os.urandom(8).hex()}"
            with socket.socket(socket.AF_UNIX) as listener:  # made here, so that callers can queue at once
                listener.bind(f"\0{self._name}")
                listener.listen(socket.SOMAXCONN)
                path = [os.path.abspath(entry) for entry in sys.path]
                self._process = subprocess.Popen(
                    [sys.executable, "-P", __file__, "serve", str(listener.fileno()), *self._modules],
                    stdin=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                    env={**self._env, "_FORGE_PATH": json.dumps(path)},
                    process_group=0,  # out of reach of the signals that a terminal sends
                )

    async def wait_for_imports(self) -> None:
        """Start the server if need be, and return when it is ready to fork, or has died."""
        import asyncio  # which a proxy shouldn't wait for

        self.start()
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_unix_connection(f"\0{self._name}")
            with contextlib.closing(writer):
                writer.write_eof()
                await reader.read()  # the server hangs up on an empty request

    def command(self, module: str) -> list[str]:
        """A command that does what `python -m module` would, in a fork of the server."""
        return [sys.executable, "-I", "-S", __file__, "proxy", self._name, module]

    def stop(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()
            self._process = None


@contextlib.contextmanager
def shared_fork_server(modules: tuple[str, ...], env: Mapping[str, str]) -> Iterator[ForkServer]:
    """The server for ranks that need these modules and variables. It ends when its last user leaves."""
    env = {**os.environ, **env}
    early = frozenset(item for item in env.items() if item[0].startswith(_READ_EARLY))
    key = modules, early, frozenset(os.sched_getaffinity(0))
    with _lock:
        server = _servers.setdefault(key, ForkServer(modules, env))
        _users[key] += 1
    try:
        yield server
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                _servers.pop(key).stop()


def _disown_after_fork() -> None:
    """A copy of a server's pipe, in a child of the driver, would keep the server alive after the driver."""
    global _lock
    _lock = threading.RLock()
    for server in _servers.values():
        if server._process and server._process.stdin:
            server._process.stdin.close()
        server._process = None


_lock = threading.RLock()
_servers: dict[object, ForkServer] = {}
_users: Counter[object] = Counter()

os.register_at_fork(after_in_child=_disown_after_fork)


# The server.


def _serve(descriptor: str, *modules: str) -> None:
    # Like a rank, it outlives a signal to the whole job. SIGIO ends it, even in the middle of an import, and
    # the kernel sends that as soon as the driver's end of its standard input is closed.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGIO, signal.SIGCHLD})
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([sys.stdin], [], [], 0)[0]:
        return
    sys.path[:] = dict.fromkeys([*json.loads(os.environ.pop("_FORGE_PATH")), *sys.path])
    launch_env = dict(os.environ)

    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # a collection in a rank would write to every object, and so copy the pages that ranks share
    gc.enable()

    server, listener = os.getpid(), socket.socket(fileno=os.dup(int(descriptor)))  # select needs a low number
    os.close(int(descriptor))
    with listener:
        request, streams = _fork_ranks(listener)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # from here on, this is a rank
    if os.getppid() == server:
        _become_rank(request, streams, launch_env)


def _fork_ranks(listener: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Fork for each proxy, and tell it how its rank ends. This returns only in a fork, with its request."""
    proxies: dict[int, socket.socket] = {}  # by their rank's pid
    wakeup, on_signal = socket.socketpair()
    on_signal.setblocking(False)
    signal.set_wakeup_fd(on_signal.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = select.select([listener, wakeup, *proxies.values()], [], [])[0]
        if wakeup in ready:
            wakeup.recv(4096)
        for pid, proxy in list(proxies.items()):
            if proxy in ready:  # it has nothing more to say, so it was killed
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with proxies.pop(pid), contextlib.suppress(OSError):
                    proxy.send(str(os.waitstatus_to_exitcode(status)).encode())
        if listener in ready:
            proxy, _ = listener.accept()
            if not (received := _receive_request(proxy)):
                proxy.close()
            elif pid := os.fork():
                proxies[pid] = proxy
                for stream in received[1]:
                    os.close(stream)
            else:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (wakeup, on_signal, proxy, *proxies.values()):
                    inherited.close()
                return received


def _receive_request(proxy: socket.socket) -> tuple[dict[str, Any], list[int]] | None:
    """A proxy's request and its standard streams; None from a stranger, or if nothing whole comes."""
    if not _is_same_user(proxy):
        return None
    streams: list[int] = []
    with contextlib.suppress(OSError, ValueError), proxy.makefile("rb") as lines:
        streams = socket.recv_fds(proxy, 1, 3)[1]
        return json.loads(lines.readline()), streams
    for stream in streams:
        os.close(stream)
    return None


def _become_rank(request: dict[str, Any], streams: list[int], launch_env: dict[str, str]) -> None:
    """Take on the proxy's surroundings, and run its module as the program."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    for name in launch_env.keys() - request["env"].keys():  # what the imports have set stays
        os.environ.pop(name, None)
    os.environ.update(request["env"])
    # These were seeded as they were imported, so all forks would draw the same numbers.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    del sys.argv[1:]
    runpy.run_module(request["module"], run_name="__main__", alter_sys=True)


# The proxy.


def _proxy(name: str, module: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # only its rank's end may end it
    request = {"module": module, "folder": os.getcwd(), "env": dict(os.environ)}
    code = -signal.SIGKILL  # what a rank gets when the server dies
    with socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError, ValueError):
        server.connect(f"\0{name}")
        if _is_same_user(server):
            socket.send_fds(server, [b"."], [0, 1, 2])
            server.sendall(json.dumps(request).encode() + b"\n")
            code = int(server.recv(16))
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core to look at is the rank's
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    sys.exit(code)


def _is_same_user(peer: socket.socket) -> bool:
    """The socket has no file, so nothing else keeps other users from connecting, or from taking its name."""
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return user == os.geteuid()


if __name__ == "__main__":
    _, role, *arguments = sys.argv
    if role == "serve":
        _serve(*arguments)
    else:
        _proxy(*arguments)
