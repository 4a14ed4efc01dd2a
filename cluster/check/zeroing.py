"""`zeroing`: a masked slot of a block being read is zero, or was written for this request or its prefix."""

from cluster.check.content import Slot, describe, slot_violation
from cluster.protocol import tags
from cluster.protocol.layout import Layout
from cluster.protocol.results import Violation


def check_zeroing(
    layout: Layout, slot: Slot, position: int | None, stamps: list[int], drafts: set[int]
) -> Violation | None:
    """Below a window, in an earlier lap of a ring and after a rejected draft, its own KV may remain."""
    if slot.tag == tags.ZERO:
        return None
    stamp, held = slot.tag ^ tags.group_bits(slot.group), tags.position_of(slot.tag)
    if stamp in drafts or (held < len(stamps) and stamps[held] == stamp):
        return None
    text = f"expected zeros under the mask, found {describe(layout, slot.tag, stamps)}"
    return slot_violation("zeroing", layout, slot, position, text)
