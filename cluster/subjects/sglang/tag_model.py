"""Takes the place of SGLang's model: each batch becomes a forward pass on the compute lane."""

from dataclasses import dataclass

from cluster.protocol.commands import Admitted, Chunk, Forward, Hold, Served
from cluster.protocol.ids import DRIVER
from cluster.protocol.layout import NO_BLOCK, Layout, Table
from cluster.protocol.messages import Found
from cluster.protocol.results import Violation
from cluster.standins.device.streams import current_stream
from cluster.subjects.hosted.host import SimHost
from cluster.subjects.sglang.frontend import Frontend, RoutedRequest
from cluster.subjects.sglang.local_copies import LocalCopies
from cluster.subjects.sglang.model.batches import Row
from cluster.subjects.sglang.model.drafter import DraftPass
from cluster.subjects.sglang.pages import KvPages

_DRAFT_PASS_NS = 200_000  # long enough for a copy that does not wait for it to come first


@dataclass
class _Stay:
    """Chunks of one attempt that follow on from each other."""

    number: int
    end: int


class TagModel:
    def __init__(
        self, layout: Layout, pages: KvPages, frontend: Frontend, host: SimHost, copies: LocalCopies
    ) -> None:
        self._copies = copies
        self._layout, self._pages, self._frontend, self._host = layout, pages, frontend, host
        self._stays: dict[RoutedRequest, _Stay] = {}
        self._ended: list[int] = []
        self._count = 0

    def launch(self, rows: list[Row], of_drafter: bool) -> None:
        for row in rows:
            if not row.writes_its_row:
                text = "writes its new KV to slots that are not in its row"
                self._report(self._frontend.find(row.rid), "written-elsewhere", text)
        if of_drafter:
            self._launch_drafter(rows)
        else:
            self._launch_model(rows)

    def _launch_drafter(self, rows: list[Row]) -> None:
        host, passes = self._host, []
        for row in rows:
            routed = self._frontend.find(row.rid)
            request = routed.request
            prompt = [*request.prompt, *request.output]
            draft = DraftPass(row, self._pages.drafter, prompt, request.tenant.namespace)
            passes.append((routed, draft))
            if not draft.has_its_state:
                text = f"gives its drafter another hidden state than that of position {row.start}"
                self._report(routed, "wrong-hidden-state", text)

        def run() -> None:
            for routed, draft in passes:
                if wrong := draft.run():
                    block, slot = divmod(wrong.slot, self._layout.block_size)
                    text = (
                        f"has its drafter read block {block}, slot {slot} on rank {wrong.rank}, which does "
                        f"not hold its draft KV for position {wrong.position}"
                    )
                    self._report(routed, "wrong-draft-kv", text)

        def issue() -> None:
            self._pages.draft_passes.append(run)
            host.out.emit(Hold("compute", _DRAFT_PASS_NS))
            host.lanes.compute(Forward(host.out.next_op(), ()))

        host.out.counters["steps.drafter"] += 1
        current_stream().launch(issue)

    def _launch_model(self, rows: list[Row]) -> None:
        for routed in [each for each in self._stays if each.ended_ns is not None]:
            self._ended.append(self._stays.pop(routed).number)
        chunks = []
        for row in rows:
            routed = self._frontend.find(row.rid)
            tables = tuple(self._table(routed, n, each, row.start) for n, each in enumerate(row.slots))
            chunks.append(self._chunk(routed, row, tables))
            self._copies.computes(routed, chunks[-1], row.kept)
        ended, self._ended = tuple(self._ended), []
        host = self._host
        host.out.counters["steps"] += 1
        current_stream().launch(lambda: host.lanes.compute(Forward(host.out.next_op(), tuple(chunks), ended)))

    def _table(self, routed: RoutedRequest, group: int, slots: list[int], start: int) -> Table:
        """A row names each slot, and paged attention takes them to fill whole pages in order."""
        size, window = self._layout.block_size, self._layout.groups[group].window
        table, first = self._pages.table(group, slots), self._pages.layers[group].first_block
        for position in range(max(0, start - window + 1) if window else 0, len(slots) if size > 1 else 0):
            block = table[position // size]
            if block != NO_BLOCK and slots[position] != (block - first) * size + position % size:
                text = f"has position {position} in slot {slots[position]}, apart from the rest of its page"
                self._report(routed, "slot-outside-page", text)
                break
        return table

    def _chunk(self, routed: RoutedRequest, row: Row, tables: tuple[Table, ...]) -> Chunk:
        known, request, start, fed = routed.tokens, routed.request, row.start, row.kept
        if start > len(known) or known[start : start + len(fed)] != fed[: len(known) - start]:
            self._report(routed, "wrong-input", f"is fed other tokens than its own from position {start}")
        known += [0] * (start - len(known))
        known += fed[len(known) - start :]
        stay, context = self._stays.get(routed), None
        if stay is None or stay.end != start:
            self._count += 1
            self._ended += [stay.number] if stay else []
            stay = self._stays[routed] = _Stay(self._count, start)
            context = tuple(known[:start])
            self._note_admission(routed, start, tables)
        stay.end += len(fed)
        return Chunk(
            run=stay.number,
            request=request,
            start=start,
            tokens=tuple(row.fed),
            tables=tables,
            sample=stay.end >= len(request.prompt) + len(request.output),
            drafts=row.drafts,
            context=context,
        )

    def _note_admission(self, routed: RoutedRequest, start: int, tables: tuple[Table, ...]) -> None:
        out, request = self._host.out, routed.request
        hit, routed.hit = routed.hit, 0
        if start < len(request.prompt):
            hit = start
            out.counters["hits.radix"] += bool(hit)
            if routed.sent == len(request.output):
                routed.admission = {"prefix_hit": hit, "queue_ns": out.now_ns - routed.arrived_ns}
        out.emit(Admitted(request.attempt, start))
        pages = hit // self._layout.block_size
        if blocks := tuple(block for table in tables for block in table[:pages] if block != NO_BLOCK):
            out.emit(Served("pool", request, blocks))

    def _report(self, routed: RoutedRequest, rule: str, text: str) -> None:
        out, request = self._host.out, routed.request.id
        out.send(
            DRIVER, Found(Violation("content", f"request {request} {text}", request, out.me.name, rule=rule))
        )
