"""What goes over the wire besides pages: fixed-size records, each checked before it is believed.

listener: greeting (magic, version, nonce)
caller:   hello (its name's digest, nonce, proof)
listener: proof
caller:   request (verb, count), then that many block ids
READ is answered by the pages. WRITE is followed by them, and answered by one byte once all have landed.
"""

import hashlib
import hmac
import struct
from collections.abc import Callable

import msgspec

from cluster.protocol.ids import Address
from cluster.transport.base import Blocks, Identity

MAGIC = b"kvrig\x00\x01\x00"  # the last two bytes are the format's version
FIELD_BYTES = 32  # of a nonce, a name's digest and a proof
READ, WRITE = 1, 2
LANDED = b"\x06"

_REQUEST = struct.Struct("<BI")


class FrameError(ConnectionError):
    """The other end broke the protocol, or does not hold the secret."""


def name_digest(address: Address) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(address)).digest()


def proof(me: Identity, listener: Address, speaker: bytes, transcript: bytes) -> bytes:
    """It covers the signature and the listener's incarnation, so a wrong model or a reused port fails too."""
    claim = msgspec.msgpack.encode((speaker, me.signature, listener, transcript))
    return hmac.digest(me.secret, claim, "sha256")


def check_proof(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise FrameError("the other end belongs to another run or model")


def encode_request(verb: int, blocks: Blocks) -> bytes:
    return _REQUEST.pack(verb, len(blocks)) + struct.pack(f"<{len(blocks)}I", *blocks)


def read_request(read: Callable[[int], bytes], pool_blocks: int) -> tuple[int, Blocks]:
    """`read(n)` gives exactly n bytes. The count is checked before anything of that size is read."""
    verb, count = _REQUEST.unpack(read(_REQUEST.size))
    if verb not in (READ, WRITE):
        raise FrameError(f"unknown verb {verb}")
    if not 0 < count <= pool_blocks:
        raise FrameError(f"a request for {count} pages of a pool of {pool_blocks}")
    blocks = struct.unpack(f"<{count}I", read(4 * count))
    if max(blocks) >= pool_blocks:
        raise FrameError(f"block {max(blocks)} is outside a pool of {pool_blocks}")
    return verb, blocks
