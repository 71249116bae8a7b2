"""Spare an agent's clients the trusted certificates, until one of them needs them.

Each new HTTP client parses them all, which costs twice as much as four calls to the policy. Those calls are
plain HTTP, so most clients never look at one.
"""

import functools
import os
import ssl
import threading
import weakref
from collections.abc import Callable
from typing import Any

_NEED_CERTIFICATES = ("wrap_socket", "wrap_bio", "get_ca_certs", "cert_store_stats")


def load_certificates_lazily() -> None:
    """Make this process's TLS contexts read a standard bundle when they are first used. Trust is the same."""
    load, lock = ssl.SSLContext.load_verify_locations, threading.Lock()
    unread: weakref.WeakKeyDictionary[ssl.SSLContext, list[str]] = weakref.WeakKeyDictionary()
    paths = ssl.get_default_verify_paths()

    def load_later(
        context: ssl.SSLContext, cafile: Any = None, capath: Any = None, cadata: Any = None
    ) -> None:
        # Any other file may be temporary, or the caller may be waiting to hear that it is damaged.
        is_standard = cafile in (paths.cafile, paths.openssl_cafile) or str(cafile).endswith(
            "certifi/cacert.pem"
        )
        if cafile and is_standard and os.path.isfile(cafile):
            unread.setdefault(context, []).append(os.path.abspath(cafile))
            if capath or cadata:
                load(context, None, capath, cadata)
        else:
            load(context, cafile, capath, cadata)

    def after_loading(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(context: ssl.SSLContext, *args: Any, **kwargs: Any) -> Any:
            with lock:  # agents may share a context
                for cafile in unread.pop(context, ()):
                    load(context, cafile)
            return method(context, *args, **kwargs)

        return call

    ssl.SSLContext.load_verify_locations = load_later  # type: ignore[method-assign, assignment]
    for name in _NEED_CERTIFICATES:
        setattr(ssl.SSLContext, name, after_loading(getattr(ssl.SSLContext, name)))
