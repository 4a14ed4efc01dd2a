"""The 64-bit tag that sits beside each KV slot and says what the slot holds.

From the top: a clear sign bit, 3 bits of group number plus one, 21 bits of position, 7 bits for the slice
of the KV heads, and 32 bits of digest of the tokens up to that position, and of the request's cache salt and
adapter. A *stamp* is a tag without its group. Every slot of a recurrent state has the tag of the last token
that was folded into it.
"""

import hashlib
from collections.abc import Iterable

ZERO = 0
POISON = -1  # every byte 0xFF, which also reads as NaN in each float type
DAMAGED = -2  # left by the `corrupt` fault

_DIGEST_BITS = 32
_SLICE_BITS = 7
_POSITION_BITS = 21
_DIGEST_MASK = (1 << _DIGEST_BITS) - 1
_POSITION_SHIFT = _DIGEST_BITS + _SLICE_BITS
_NEXT_POSITION = 1 << _POSITION_SHIFT
_GROUP_SHIFT = _POSITION_SHIFT + _POSITION_BITS
MAX_SLICES = 1 << _SLICE_BITS
MAX_POSITIONS = 1 << _POSITION_BITS


def namespace_of(cache_salt: str | None, adapter: str | None) -> int:
    """What a request's digests start from. It is the same in every process, and 0 with neither."""
    if not (cache_salt or adapter):
        return 0
    return int.from_bytes(hashlib.blake2b(ascii((cache_salt, adapter)).encode(), digest_size=7).digest())


def extend_stamps(stamps: list[int], tokens: Iterable[int], head_slice: int = 0, namespace: int = 0) -> None:
    """Append the stamps of `tokens`, which follow the tokens already stamped."""
    bits = head_slice << _DIGEST_BITS
    stamp = stamps[-1] ^ bits if stamps else namespace
    position = len(stamps) << _POSITION_SHIFT
    for token in tokens:
        # Python hashes a tuple of ints the same way in every process.
        stamp = position | hash((stamp, token)) & _DIGEST_MASK
        stamps.append(stamp | bits if bits else stamp)
        position += _NEXT_POSITION


def group_bits(group: int) -> int:
    """What to OR into a stamp to make it a tag of that group."""
    return (group + 1) << _GROUP_SHIFT


def group_of(tag: int) -> int:
    return (tag >> _GROUP_SHIFT) - 1


def position_of(tag: int) -> int:
    return tag >> _POSITION_SHIFT & (MAX_POSITIONS - 1)


def slice_of(tag: int) -> int:
    return tag >> _DIGEST_BITS & (MAX_SLICES - 1)


def digest_of(tag: int) -> int:
    return tag & _DIGEST_MASK
