"""`content` and `zeroing`, which judge tags and not the floats. Every slot read for a request holds that
request's KV, and a masked slot beside it is zero, or was written for this request or its prefix."""

from msgspec import Struct
from msgspec.structs import replace

from cluster.protocol import tags
from cluster.protocol.layout import Layout
from cluster.protocol.results import Check, Violation


class Slot(Struct, frozen=True, gc=False):
    """One slot of a block that attention read."""

    request: int
    group: int
    block: int
    offset: int
    tag: int


def describe(layout: Layout, tag: int, stamps: list[int]) -> str:
    """A tag in words, as seen by the request with these stamps."""
    special = {tags.ZERO: "zeros", tags.POISON: "poison (never written)", tags.DAMAGED: "damaged KV"}
    if tag in special:
        return special[tag]
    if not 0 <= tags.group_of(tag) < len(layout.groups):
        return f"bytes that are no tag ({tag:#x})"
    whose = "its own" if tags.is_among(tag, stamps) else "another prefix's"
    return f"{whose} {_contents(layout, tag, with_kind=True)}"


def _contents(layout: Layout, tag: int, with_kind: bool) -> str:
    kind, position = layout.groups[tags.group_of(tag)].kind, tags.position_of(tag)
    heads = f" in head slice {tags.slice_of(tag)}" if layout.slices > 1 else ""
    if kind == "recurrent":
        return f"state after position {position}{heads}"
    return f"{f'{kind} ' if with_kind else ''}KV for position {position}{heads}"


def slot_violation(check: Check, layout: Layout, slot: Slot, position: int | None, text: str) -> Violation:
    kind = layout.groups[slot.group].kind
    message = f"request {slot.request} read {kind} block {slot.block}, slot {slot.offset}: {text}"
    return Violation(check, message, slot.request, group=kind, block=slot.block, position=position)


def _used(violation: Violation, tag: int, stamps: list[int]) -> Violation:
    """For a slot that went into the request's output. Only the driver can tell whose KV it was."""
    return violation if tag <= tags.ZERO or tags.is_among(tag, stamps) else replace(violation, tag=tag)


def check_content(layout: Layout, slot: Slot, position: int, stamps: list[int]) -> Violation | None:
    """For a slot that is attended to as `position`."""
    wanted = stamps[position] | tags.group_bits(slot.group)
    if slot.tag == wanted:
        return None
    found = describe(layout, slot.tag, stamps)
    text = f"expected its {_contents(layout, wanted, with_kind=False)}, found {found}"
    return _used(slot_violation("content", layout, slot, position, text), slot.tag, stamps)


def check_zeroing(
    layout: Layout, slot: Slot, position: int | None, stamps: list[int], drafts: set[int]
) -> Violation | None:
    """Below a window, in an earlier lap of a ring and after a rejected draft, its own KV may remain."""
    if slot.tag == tags.ZERO:
        return None
    stamp, held = slot.tag ^ tags.group_bits(slot.group), tags.position_of(slot.tag)
    if stamp in drafts or (held < len(stamps) and stamps[held] == stamp):
        return None
    # A hit on part of a block brings all of it. Its later slots have another request's KV, or only a part of
    # that if a store read them as they were written.
    own_group = tags.group_of(slot.tag) == tags.group_of(tags.group_bits(slot.group))
    if layout.partial_hits and (own_group or slot.tag == tags.DAMAGED):
        return None
    text = f"expected zeros under the mask, found {describe(layout, slot.tag, stamps)}"
    return slot_violation("zeroing", layout, slot, position, text)


def check_first_state(layout: Layout, slot: Slot, stamps: list[int]) -> Violation | None:
    """A request's first token is folded into whatever its state block holds."""
    if slot.tag == tags.ZERO:
        return None
    text = f"expected its state to start from zeros, found {describe(layout, slot.tag, stamps)}"
    return _used(slot_violation("zeroing", layout, slot, 0, text), slot.tag, stamps)
