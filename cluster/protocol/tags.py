"""The 64-bit tag that sits beside each KV slot and says what the slot holds.

From the top: a clear sign bit, 3 bits of group number plus one, 21 bits of position, 39 bits of digest of
the tokens up to that position. A *stamp* is a tag without its group.
"""

from collections.abc import Iterable

ZERO = 0
POISON = -1  # every byte 0xFF, which also reads as NaN in each float type
DAMAGED = -2  # left by the `corrupt` fault

_DIGEST_BITS = 39
_POSITION_BITS = 21
_DIGEST_MASK = (1 << _DIGEST_BITS) - 1
_GROUP_SHIFT = _DIGEST_BITS + _POSITION_BITS
MAX_POSITIONS = 1 << _POSITION_BITS


def extend_stamps(stamps: list[int], tokens: Iterable[int]) -> None:
    """Append the stamps of `tokens`, which follow the tokens already stamped."""
    stamp = stamps[-1] if stamps else 0
    for position, token in enumerate(tokens, len(stamps)):
        # Python hashes a tuple of ints the same way in every process.
        stamp = position << _DIGEST_BITS | hash((stamp, token)) & _DIGEST_MASK
        stamps.append(stamp)


def group_bits(group: int) -> int:
    """What to OR into a stamp to make it a tag of that group."""
    return (group + 1) << _GROUP_SHIFT


def group_of(tag: int) -> int:
    return (tag >> _GROUP_SHIFT) - 1


def position_of(tag: int) -> int:
    return tag >> _DIGEST_BITS & (MAX_POSITIONS - 1)
