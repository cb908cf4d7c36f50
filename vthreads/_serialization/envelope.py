"""The outside of a saved thread: a header, a manifest in JSON, a pickle and a checksum.

docs/serialization.md describes the layout. Nothing here runs code that the bytes choose.
"""

import hashlib
import json
import platform
import struct
import sys
from typing import NamedTuple

from vthreads._errors import SerializationError

MAGIC = b"VTHREAD\0"
FORMAT_VERSION = 1
# The magic, the format version, Python's major and minor version, and the lengths of the two parts.
_HEADER = struct.Struct(">8sHBBIQ")
_CHECKSUM_SIZE = hashlib.sha256().digest_size


class FunctionName(NamedTuple):
    """A function that is on the stack, and that the loading process must have too."""

    module: str
    qualname: str
    fingerprint: str


class Manifest(NamedTuple):
    name: str
    daemon: bool
    functions: list[FunctionName]
    python: str = platform.python_version()


def seal(manifest: Manifest, pickled: bytes) -> bytes:
    text = json.dumps(manifest._asdict(), separators=(",", ":")).encode()
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, *sys.version_info[:2], len(text), len(pickled))
    body = header + text + pickled
    return body + hashlib.sha256(body).digest()


def refusal(reason: str) -> SerializationError:
    return SerializationError(f"Cannot resume the thread: {reason}.")


def _read_manifest(text: bytes) -> Manifest:
    match json.loads(text):
        case {
            "name": str(name),
            "daemon": int(daemon),
            "functions": [*rows],
            "python": str(python),
        }:
            return Manifest(name, bool(daemon), list(map(_read_function, rows)), python)
    raise ValueError("a field is missing, or has the wrong type")


def _read_function(row: object) -> FunctionName:
    match row:
        case [str(module), str(qualname), str(fingerprint)]:
            return FunctionName(module, qualname, fingerprint)
    raise ValueError("a function is not given as three strings")


def unseal(data: bytes) -> tuple[Manifest, bytes]:
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise refusal("the bytes are damaged, or did not come from park_and_serialize")
    if len(data) < _HEADER.size:
        raise refusal(f"the bytes are cut short: there are only {len(data)}")
    _, version, major, minor, text_size, pickle_size = _HEADER.unpack_from(data)
    if version != FORMAT_VERSION:
        raise refusal(
            f"the bytes have format version {version} and this vthreads reads version"
            f" {FORMAT_VERSION}, so they are damaged or come from a later release"
        )
    text_end = _HEADER.size + text_size
    size = text_end + pickle_size + _CHECKSUM_SIZE
    if len(data) != size:
        fault = "cut short or damaged" if len(data) < size else "damaged"
        raise refusal(f"the bytes are {fault}: there are {len(data):,} and should be {size:,}")
    if hashlib.sha256(data[:-_CHECKSUM_SIZE]).digest() != data[-_CHECKSUM_SIZE:]:
        raise refusal("the bytes are damaged: their checksum is wrong")
    if (major, minor) != sys.version_info[:2]:
        raise refusal(
            f"it was saved by Python {major}.{minor}, and this is Python"
            f" {sys.version_info.major}.{sys.version_info.minor}; resume it with the same version"
        )
    try:
        manifest = _read_manifest(data[_HEADER.size : text_end])
    except (ValueError, RecursionError) as error:
        raise refusal("the bytes are damaged: their manifest cannot be read") from error
    return manifest, data[text_end:-_CHECKSUM_SIZE]
