"""The live runtime's `Device`: a real model over a real pool."""

from collections.abc import Callable, Sequence
from ctypes import CDLL

import torch
from torch import Tensor

from cluster.model import warm_up
from cluster.model.allocator import keep_freed_memory
from cluster.model.collectives import Collectives
from cluster.model.describe import ModelInfo
from cluster.model.kernels import BuildError, build
from cluster.model.pages import Pages, indices
from cluster.model.plan import PassSpan, lay_out, ranges
from cluster.model.sampling import sample
from cluster.model.slicing import slice_shape
from cluster.model.staging import download
from cluster.model.tag_reader import TagReader
from cluster.model.transformer import Slices, Transformer
from cluster.model.triton_attention import TritonKernels
from cluster.model.weights import load_weights
from cluster.protocol.config import Config
from cluster.protocol.device import Piece
from cluster.protocol.events import Sampled
from cluster.protocol.ranks import slices_held


class ModelRunner:
    """`pool` is uint8 [blocks, page_bytes], and the model runs on the device that holds it.

    With ranks it is one rank's pages, and each call gets a piece for each of that rank's slices in turn.
    On a GPU a call may return with its work still queued on the current stream.
    """

    def __init__(
        self, config: Config, info: ModelInfo, pool: Tensor, place: Collectives | None = None
    ) -> None:
        layout, dtype, place = info.layout, getattr(torch, info.dtype), place or Collectives()
        self._replay_tokens, self._place = layout.replay_tokens, place
        self._slices = len(slices_held(place.rank, place.ranks, layout.slices))
        # Only rank 0 is asked for experts, but the others must run the same rows as it does.
        self._others_capture = config.capture_experts and place.ranks > 1
        tile_bytes = layout.block_size * info.architecture.head_dim * dtype.itemsize
        shape = slice_shape(info.architecture, layout.slices, place.ranks, tile_bytes)
        self._pages = Pages(pool, shape, layout.block_size, dtype)
        self.kernels: CDLL | TritonKernels | None = None
        self.notices: list[str] = []
        try:
            if not pool.is_cpu:
                self.kernels = TritonKernels(self._pages)
            elif not info.builtin:  # a tiny model would not repay the wait
                self.kernels = build(self._pages)
        except BuildError as error:
            language = "C" if pool.is_cpu else "Triton"
            self.notices.append(
                f"the {language} kernels did not build, so the model ran more slowly: {error}"
            )
        self._model = Transformer(load_weights(info), info.architecture, self._pages, self.kernels, place)
        self._tags = TagReader(self._pages.tags)
        if pool.is_cpu:
            keep_freed_memory()
        else:
            page = pool[warm_up.BLOCK].clone()
            warm_up.warm_up(self, layout, self._slices)
            pool[warm_up.BLOCK] = page
            torch.cuda.current_stream(pool.device).synchronize()

    @torch.inference_mode()
    def zero(self, blocks: Sequence[int]) -> None:
        self._pages.zero(blocks)

    @torch.inference_mode()
    def replay(self, pieces: Sequence[Piece]) -> None:
        slices = self._by_slice([piece for piece in pieces if piece.start])
        if (pieces := slices[0]) and self._replay_tokens:
            bounds = [(max(0, piece.start - self._replay_tokens), piece.start) for piece in pieces]
            spans = lay_out(pieces, bounds, [end - start for start, end in bounds])
            self._model.run(slices, spans, lay_out(pieces, bounds, [0] * len(pieces)), replay=True)

    def forward(self, pieces: Sequence[Piece]) -> list[Sampled]:
        return self.launch(pieces)()

    @torch.inference_mode()
    def launch(self, pieces: Sequence[Piece]) -> Callable[[], list[Sampled]]:
        if not pieces:
            return list
        slices = self._by_slice(pieces)
        pieces = slices[0]
        bounds = [(piece.start, len(piece.tokens)) for piece in pieces]
        spans = lay_out(pieces, bounds, [end - start for start, end in bounds])
        capture = any(piece.experts for piece in pieces)
        wanted = spans
        if not (capture or self._others_capture):
            wanted = lay_out(pieces, bounds, [piece.samples for piece in pieces])
        normed, choices = self._model.run(slices, spans, wanted, replay=False)
        sampled = [download(column) for column in self._sample(normed, wanted)]
        routed = download(torch.stack(choices, dim=1).to(torch.int16)) if capture else None

        def finish() -> list[Sampled]:
            tokens, logprobs, *tops = (column().tolist() for column in sampled)
            results, first = [], 0
            for piece, start, end, row, *_ in spans:
                own = slice(first, first + piece.samples)
                experts = routed()[row : row + end - start].tobytes() if routed and piece.experts else b""
                count = piece.sampling.top_logprobs
                rows = zip(*(column[own] for column in tops), strict=True) if count else ()
                top = tuple(tuple(zip(ids[:count], values[:count], strict=True)) for ids, values in rows)
                results += [Sampled(tuple(tokens[own]), tuple(logprobs[own]), experts, top)] * self._slices
                first = own.stop
            return results

        return finish

    @torch.inference_mode()
    def keep_drafts(self, pieces: Sequence[Piece]) -> None:
        self._model.keep_drafts(self._by_slice(pieces))

    @torch.inference_mode()
    def read_tags(self, blocks: Sequence[int]) -> Callable[[], list[list[int]]]:
        return self._tags.read(blocks)

    @torch.inference_mode()
    def corrupt(self, block: int, slot: int, rank: int = 0) -> None:
        self._pages.corrupt(block, slot)

    def _by_slice(self, pieces: Sequence[Piece]) -> Slices:
        return [pieces[place :: self._slices] for place in range(self._slices)]

    def _sample(self, normed: Tensor, spans: Sequence[PassSpan]) -> tuple[Tensor, ...]:
        draws = [
            (span.piece.sampling, position + 1)
            for span in spans
            for position in range(span.end - span.piece.samples, span.end)
        ]
        if not draws:
            return torch.empty(0), torch.empty(0)
        if self._place.rank:  # it needs the tokens too, to know which drafts held and what to run next
            zeros = torch.zeros(len(draws), device=normed.device)
            return self._place.sum(zeros.long()), zeros
        firsts = [span.query_row + span.queries - span.piece.samples for span in spans]
        rows = indices(ranges(firsts, [span.piece.samples for span in spans]), normed.device)
        tokens, *logprobs = sample(self._model.logits(normed[rows]), draws)
        return self._place.sum(tokens), *logprobs
