"""`socket` and `ssl`. The methods of the C types are replaced, which reaches existing sockets."""

import _socket
import os
import socket
import termios
from collections.abc import Callable
from types import ModuleType

from vthreads._adapters.late_imports import when_imported
from vthreads._adapters.simple import waits, works
from vthreads._cpython import socket_alias
from vthreads._cpython.patching import on_restore, rebind, replace, wrap
from vthreads._io.net import (
    connections,
    names,
    sendfile,
    socket_lifetime,
    socket_modes,
    tls,
    transfer,
)

_Method = Callable[..., object]
_TRANSFERS = (
    *("recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "recvmsg_into"),
    *("send", "sendall", "sendto", "sendmsg"),
)


def _bind(original: _Method) -> _Method:
    return lambda sock, address, /: original(sock, names.resolved(sock, address))


def _patch_tls_calls(module: ModuleType) -> None:
    operations = {"read": "read", "write": "write", "do_handshake": "handshake", "shutdown": None}
    if hasattr(module._SSLSocket, "sendfile"):  # Python 3.15 has it, for TLS in the kernel.
        operations["sendfile"] = "sendfile"
    for name, operation in operations.items():
        method = getattr(module._SSLSocket, name)
        replace(module._SSLSocket, name, tls.parking(method, operation, module))
    # Reading a bundle of certificates takes tens of milliseconds, without the GIL.
    for name in ("load_verify_locations", "set_default_verify_paths", "load_dh_params"):
        wrap(module._SSLContext, name, works)
    # This waits for a password, and meanwhile the context points into its caller's C stack.
    wrap(module._SSLContext, "load_cert_chain", waits)


def _patch_tls_sockets(module: ModuleType) -> None:
    rebind(module.SSLSocket, "gettimeout", socket_modes.timeout_of)
    rebind(module.SSLSocket, "timeout", property(socket_modes.timeout_of))
    for name in ("settimeout", "getblocking", "setblocking"):
        replace(module.SSLSocket, name, getattr(tls, name))
    for name in ("unwrap", "shutdown", "_real_connect"):
        wrap(module.SSLSocket, name, tls.ending)
    wrap(module.SSLSocket, "detach", tls.detaching)
    wrap(module.SSLSocket, "_real_close", tls.closing)


def _patch_fcntl(module: ModuleType) -> None:
    wrap(module, "fcntl", socket_modes.watching_mode(module.F_SETFL))
    wrap(module, "ioctl", socket_modes.watching_mode(termios.FIONBIO))


def install() -> None:
    for name in _TRANSFERS:
        replace(_socket.socket, name, getattr(transfer, name))
    for name in ("connect", "connect_ex", "listen"):
        replace(_socket.socket, name, getattr(connections, name))
    replace(_socket.socket, "_accept", connections.accept)
    wrap(_socket.socket, "bind", _bind)
    wrap(socket.socket, "_sendfile_use_sendfile", sendfile.in_pieces)

    replace(_socket.socket, "close", socket_lifetime.close)
    replace(_socket.socket, "detach", socket_lifetime.detach)
    replace(_socket, "close", socket_lifetime.close_descriptor)
    wrap(_socket, "dup", socket_lifetime.duplicating)
    wrap(os, "dup", socket_lifetime.duplicating)
    wrap(os, "set_inheritable", socket_lifetime.watching_inheritance)
    when_imported("_posixsubprocess", lambda m: wrap(m, "fork_exec", socket_lifetime.spawning))

    wrap(_socket.socket, "setsockopt", socket_modes.watching_options)
    wrap(socket.socket, "__init__", socket_modes.watching_adoption)
    wrap(os, "set_blocking", socket_modes.watching_mode(None))
    when_imported("fcntl", _patch_fcntl)
    socket_modes.inspect_existing_sockets()
    socket_alias.prepare()

    replace(_socket, "getaddrinfo", names.getaddrinfo)
    for name in ("gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo"):
        wrap(_socket, name, works)

    when_imported("_ssl", _patch_tls_calls)
    when_imported("ssl", _patch_tls_sockets)
    on_restore(tls.restore_all_timeouts)
