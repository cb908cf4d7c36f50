"""The table of C calls that are known to block, and what is done about each.

To add one, add a row under its C module. A module is patched when it is imported, so nothing is
imported here on its account. Names that this platform or version lacks are skipped.

Every standard module that releases the GIL is here, or is patched by a neighbour of this file, or
is gated, or releases it only for a moment. A test checks each interpreter's modules for that.
"""

import functools
import gc
import os
from collections.abc import Callable
from types import ModuleType

from vthreads._adapters import postgres, psycopg, simple, sqlite, sqlite_callbacks
from vthreads._adapters.late_imports import when_imported
from vthreads._adapters.simple import method_works_from, waits, works, works_from
from vthreads._cpython.patching import rebind, wrap
from vthreads._gates import gating
from vthreads._io.calls import Policy
from vthreads._io.files import locks, pace
from vthreads._io.process import semaphores

# The owner (the module itself, a class in it, or a function that finds one), names, and policy.
Row = tuple[str | Callable[[ModuleType], type], str, Callable[..., object]]
KB = 1024  # Each size below takes a few milliseconds of work.
LARGE_HASH = 2048 * KB


def _zlib_compressor(zlib: ModuleType) -> type:
    return type(zlib.compressobj())


def _zlib_decompressor(zlib: ModuleType) -> type:
    return type(zlib.decompressobj())


def _audio_device(ossaudiodev: ModuleType) -> type:
    """The module does not export this class."""
    return next(each for each in object.__subclasses__() if each.__name__ == "oss_audio_device")


def _shielded(policy: Policy) -> Policy:
    """For a call that is usually quick, and that no program expects an interrupt from."""

    return lambda original: simple.shielded(policy(original))


_SHA3 = ("sha3_224", "sha3_256", "sha3_384", "sha3_512", "shake_128", "shake_256")
_SHA2 = ("sha224", "sha256", "sha384", "sha512")
_OPENSSL_HASHES = " ".join(f"openssl_{name}" for name in ("md5", "sha1", *_SHA2, *_SHA3))


def _hashes(position: int) -> Policy:
    """It is shielded because `gzip` adds to its checksum after it has written the data."""
    return works_from(LARGE_HASH, position, ("data", "string", "msg"), _shielded(works))


def _rehash_constructors(module: ModuleType) -> None:
    """`hmac` looks a constructor up in this table, and patching a built-in changes its hash."""
    for table in gc.get_referents(module._constructors):
        entries = list(table.items())
        table.clear()
        table.update(entries)


def _updates(*classes: str) -> list[Row]:
    return [(name, "update", _hashes(1)) for name in classes]


CALLS: dict[str, list[Row]] = {
    "builtins": [("", "input", simple.reads_terminal)],
    os.name: [("", "system", waits), ("", "lockf", locks.by_lockf_command)],
    "fcntl": [
        ("", "flock lockf", locks.by_flags),
        ("", "fcntl", locks.by_fcntl_command),
        ("", "ioctl", _shielded(waits)),
    ],
    "termios": [("", "tcdrain tcsendbreak tcsetattr", waits)],
    "_curses": [
        ("window", "getch getkey get_wch getstr", waits),
        ("window", "refresh", _shielded(waits)),  # It waits for a terminal that is full or stopped.
    ],
    "syslog": [("", "syslog", _shielded(waits))],
    "ossaudiodev": [(_audio_device, "read write writeall sync flush close __exit__", waits)],
    # These may ask a server, such as LDAP's.
    "pwd": [("", "getpwnam getpwuid", _shielded(works))],
    "grp": [("", "getgrnam getgrgid", _shielded(works))],
    "nis": [("", "match cat", works)],
    "_socket": [("", "getservbyname getservbyport getprotobyname", _shielded(works))],
    # A subinterpreter's code is not patched, and cannot be switched out.
    "_xxsubinterpreters": [("", "run_string", waits)],
    "_interpreters": [("", "exec call run_string run_func", waits)],
    "_interpchannels": [("", "send send_buffer", waits)],
    "_signal": [("", "pause sigwait sigwaitinfo sigtimedwait", waits)],
    "_multiprocessing": [
        ("SemLock", "acquire", semaphores.semaphore_acquire),
        ("SemLock", "__enter__", semaphores.semaphore_enter),
        ("SemLock", "release __exit__", semaphores.semaphore_release),
        ("SemLock", "_is_mine", semaphores.semaphore_is_mine),
    ],
    "_hashlib": [
        ("", "pbkdf2_hmac", works_from(2000, 3, ("iterations",))),
        ("", "scrypt", works),
        ("", _OPENSSL_HASHES, _hashes(0)),
        ("", "new hmac_new hmac_digest", _hashes(1)),
        *_updates("HASH", "HMAC"),
    ],
    "_blake2": _updates("blake2b", "blake2s"),
    # `hashlib` falls back on these where OpenSSL lacks an algorithm.
    "_md5": [("", "md5", _hashes(0)), *_updates("MD5Type")],
    "_sha1": [("", "sha1", _hashes(0)), *_updates("SHA1Type")],
    "_sha2": [
        ("", " ".join(_SHA2), _hashes(0)),
        *_updates(*(f"{name.upper()}Type" for name in _SHA2)),
    ],
    "_sha3": _updates(*_SHA3),
    "_hmac": [("", "new", _hashes(1)), *_updates("HMAC")],
    "binascii": [("", "crc32", _hashes(0))],
    "zlib": [
        ("", "crc32 adler32", _hashes(0)),
        ("", "compress", works_from(64 * KB)),
        ("", "decompress", works_from(256 * KB)),
        (_zlib_compressor, "compress flush copy", method_works_from(64 * KB)),
        (_zlib_decompressor, "decompress flush copy", method_works_from(256 * KB)),
        ("_ZlibDecompressor", "decompress", method_works_from(256 * KB)),
    ],
    "_bz2": [
        ("BZ2Compressor", "compress", method_works_from(16 * KB)),
        ("BZ2Compressor", "flush", method_works_from(0)),
        ("BZ2Decompressor", "decompress", method_works_from(4 * KB)),
    ],
    "_lzma": [
        ("LZMACompressor", "compress", method_works_from(8 * KB)),
        ("LZMACompressor", "flush", method_works_from(0)),
        ("LZMADecompressor", "decompress", method_works_from(32 * KB)),
    ],
    "_zstd": [
        ("", "train_dict finalize_dict", works),
        ("ZstdCompressor", "compress flush", method_works_from(128 * KB)),
        ("ZstdDecompressor", "decompress", method_works_from(256 * KB)),
    ],
    "_sqlite3": [
        ("Connection", "__init__", sqlite.opens),
        ("Connection", "cursor", sqlite.makes_cursor),
        ("Connection", "execute executemany executescript", sqlite.on_new_cursor),
        ("Connection", "commit rollback", sqlite.ends_transaction),
        ("Connection", "__exit__", sqlite.exits),
        ("Connection", "isolation_level autocommit", sqlite.commits_when_set),
        ("Connection", "close blobopen serialize deserialize load_extension", sqlite.compensates),
        ("Connection", "backup", sqlite.backs_up),
        ("Connection", "create_function", sqlite_callbacks.defines(2, "func")),
        ("Connection", "create_collation", sqlite_callbacks.defines(1, "callback")),
        (
            "Connection",
            "create_aggregate create_window_function",
            sqlite_callbacks.defines(2, "aggregate_class"),
        ),
        ("Connection", "set_authorizer set_progress_handler set_trace_callback", sqlite.observes),
        ("Connection", "setlimit", sqlite.compensates),
        ("Connection", "getlimit getconfig setconfig", sqlite.takes_turn),
        ("Connection", "enable_load_extension", sqlite.takes_turn),
        ("Cursor", "__init__", sqlite.starts_cursor),
        ("Cursor", "execute", sqlite.executes),
        ("Cursor", "executemany", sqlite.executes_many),
        ("Cursor", "executescript", sqlite.compensates),
        ("Cursor", "fetchone __next__", sqlite.fetches_one),
        ("Cursor", "fetchmany fetchall", sqlite.fetches_many),
        ("Cursor", "close", sqlite.takes_turn),
        ("Blob", "read write close __exit__ __getitem__ __setitem__", sqlite.compensates),
        ("Blob", "seek tell __len__ __enter__", sqlite.takes_turn),
    ],
    "psycopg.connection": [("Connection", "wait", psycopg.cancels)],
    "psycopg.cursor": [("Cursor", "execute executemany", psycopg.checks_first)],
    "psycopg2._psycopg": [
        ("", "set_wait_callback", postgres.set_callback),
        ("", "get_wait_callback", postgres.get_callback),
        ("", "_connect", postgres.plain),
        ("connection", "commit rollback", postgres.parks),
        ("connection", "__enter__", postgres.enters),
        ("connection", "__exit__", postgres.exits),
        ("connection", "cancel", waits),
        ("connection", "close reset lobject set_session set_isolation_level", postgres.plain),
        ("connection", "set_client_encoding tpc_begin tpc_prepare", postgres.plain),
        ("connection", "tpc_commit tpc_rollback tpc_recover", postgres.plain),
        ("connection", "autocommit isolation_level readonly deferrable", postgres.plain_setter),
        ("cursor", "execute callproc", postgres.parks),
        ("cursor", "executemany copy_from copy_to copy_expert", postgres.plain),
        ("cursor", "fetchone fetchmany fetchall __next__ scroll close", postgres.plain_if_named),
        ("lobject", "read write seek tell close unlink export truncate", postgres.plain),
        ("ReplicationCursor", "start_replication_expert consume_stream", postgres.plain),
        ("ReplicationCursor", "read_message", postgres.plain),
    ],
}


def _wait_in_python(waiting: ModuleType) -> None:
    """psycopg 3 waits in C unless it sees gevent. Its Python versions park."""
    if waiting.wait is getattr(waiting, "wait_c", None):
        rebind(waiting, "wait", waiting.wait_poll)
        if hasattr(waiting, "wait_connect_gen"):
            rebind(waiting, "wait_connect", waiting.wait_connect_gen)


# What a module needs besides its rows, and before them.
_FIRST: dict[str, Callable[[ModuleType], None]] = {
    "_sqlite3": sqlite.start,
    "_tkinter": gating.gate_built_in,
    "psycopg2._psycopg": postgres.start,
    "psycopg.waiting": _wait_in_python,
}

# Left alone by `patch_all(files=False)`.
FILE_CALLS: dict[str, list[Row]] = {
    os.name: [
        ("", "stat lstat statvfs access readlink listdir scandir", pace.metadata.wrap),
        ("", "mkdir rmdir remove unlink rename replace link symlink", pace.metadata.wrap),
        ("", "chmod chown utime truncate ftruncate", pace.metadata.wrap),
        ("", "fchmod fchown lchown fstatvfs mkfifo mknod posix_fadvise", pace.metadata.wrap),
        ("", "getxattr setxattr listxattr removexattr", pace.metadata.wrap),
        ("", "sync posix_fallocate copy_file_range", works),
        ("", "splice eventfd_read", waits),
    ],
}


def _patch(rows: list[Row], module: ModuleType) -> None:
    for where, names, policy in rows:
        if callable(where):
            owner: object = where(module)
        else:
            owner = getattr(module, where, None) if where else module
        for name in names.split() if owner else ():
            wrap(owner, name, policy)


def install(files: bool) -> None:
    for name, start in _FIRST.items():
        when_imported(name, start)
    for table in (CALLS, FILE_CALLS) if files else (CALLS,):
        for name, rows in table.items():
            when_imported(name, functools.partial(_patch, rows))
    when_imported("_hashlib", _rehash_constructors)
