"""The 64-bit tag that sits beside each KV slot and says what the slot holds.

From the top: a clear sign bit, 3 bits of group number plus one, 21 bits of position, 7 bits for the slice
of the KV heads, and 32 bits of digest of the tokens and images up to that position, and of the request's
cache salt and adapter. A *stamp* is a tag without its group. Every slot of a recurrent state has the tag of
the last token that was folded into it.
"""

import hashlib
from collections.abc import Iterable, Sequence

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
_IMAGE = 1 << 31
MAX_SLICES = 1 << _SLICE_BITS
MAX_POSITIONS = 1 << _POSITION_BITS

Images = Sequence[tuple[str, int, int]]
"""Each one's name, and the offset and length of its placeholders in a prompt."""


def image_digest(name: str, length: int) -> str:
    """At another size it is another image."""
    return hashlib.sha256(ascii((name, length)).encode()).hexdigest()


def image_tokens(name: str, length: int) -> list[int]:
    """What a model sees in place of its placeholders: 32-bit numbers beyond any vocabulary."""
    digest = int(image_digest(name, length)[:15], 16)
    return [hash((digest, place)) & _DIGEST_MASK | _IMAGE for place in range(length)]


def as_seen(tokens: Sequence[int], images: Images) -> list[int]:
    """The start of a request, as its KV depends on it."""
    seen = list(tokens)
    for name, offset, length in images:
        seen[offset : offset + length] = image_tokens(name, length)
    return seen[: len(tokens)]


def with_due_images(given: Sequence[int], due: Sequence[int]) -> list[int]:
    """What a model was `given`, put right wherever that or what was `due` is part of an image."""
    pairs = zip(given, due, strict=False)
    return [*[right if max(token, right) >= _IMAGE else token for token, right in pairs], *given[len(due) :]]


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
    """What to OR into a stamp to make it a tag of that group. Groups seven apart share their bits."""
    return (group % 7 + 1) << _GROUP_SHIFT


def slice_bits(head_slice: int) -> int:
    """What tells a tag of that slice from one of the first."""
    return head_slice << _DIGEST_BITS


def group_of(tag: int) -> int:
    return (tag >> _GROUP_SHIFT) - 1


def position_of(tag: int) -> int:
    return tag >> _POSITION_SHIFT & (MAX_POSITIONS - 1)


def slice_of(tag: int) -> int:
    return tag >> _DIGEST_BITS & (MAX_SLICES - 1)


def digest_of(tag: int) -> int:
    return tag & _DIGEST_MASK


def is_among(tag: int, stamps: Sequence[int]) -> bool:
    """Whether it is of the request with these stamps, in any group and slice."""
    position = position_of(tag)
    return position < len(stamps) and digest_of(stamps[position]) == digest_of(tag)
