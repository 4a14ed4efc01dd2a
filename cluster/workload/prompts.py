"""Requests from a prompt file."""

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.tags import MAX_POSITIONS
from cluster.protocol.workload import Continues, WorkItem
from cluster.workload.arrival_times import arrival_times, turn_time
from cluster.workload.columns import NumberColumn
from cluster.workload.formats import OUTPUT_COLUMNS, Format, first_of
from cluster.workload.lazy_prompt import TokenSource
from cluster.workload.row import Row
from cluster.workload.row_prompts import Encoder, Prompt, PromptReader
from cluster.workload.rows import RowFile
from cluster.workload.selection import Selection
from cluster.workload.sessions import check_history

DEFAULT_MAX_TOKENS = 64
_CHARS_PER_TOKEN = 4


def prompt_items(
    config: Config,
    file: RowFile,
    form: Format,
    encoder: Encoder,
    source: TokenSource,
    eos_tokens: tuple[int, ...],
) -> tuple[list[WorkItem], Selection]:
    workload = config.workload
    reader = PromptReader(workload, form, encoder)
    # The simulator's tokens are arbitrary, so one of them must not pass for the model's end of text.
    stop_tokens = () if workload.ignore_eos or config.runtime == "sim" else eos_tokens
    outputs = (form.output,) if form.output else OUTPUT_COLUMNS
    lengths = {column: NumberColumn(file, column, whole=True) for column in outputs}

    def tokens_of(row: Row) -> tuple[int, int]:
        """By the length of the row's text, since encoding a whole log would take too long."""
        column = first_of(outputs, row.filled)
        return len(str(row.values)) // _CHARS_PER_TOKEN, lengths[column].count(row, 0) if column else 0

    chosen = Selection(file, form, workload, reader.why_not, tokens_of)
    items: list[WorkItem] = []
    starts: list[int] = []  # of each row's items
    times = arrival_times(config, len(chosen.rows), chosen.recorded_ns)
    for number, (row, link, start_ns) in enumerate(zip(chosen.rows, chosen.links, times, strict=True)):
        starts.append(len(items))
        column = first_of(outputs, row.filled)
        own_limit = chosen.at_least_one(lengths[column].count(row, 0)) if column else None
        history: tuple[int, ...] = ()
        continues, has_its_system = None, False
        if link.previous is not None and reader.column(row) == "text_input":  # the reply is not on record
            index = starts[link.previous + 1] - 1
            continues = Continues(index, min(items[index].max_tokens, MAX_POSITIONS))
            history = (*items[index].prompt, *source.tokens((index + 1, continues.reply_tokens)))
            has_its_system = reader.system(row) == reader.system(chosen.rows[link.previous])
        check_history(row, len(history))
        before = None
        for turn, prompt in enumerate(reader.prompts(row, chosen.unused, has_its_system)):
            recorded = prompt.reasoning_tokens + prompt.reply_tokens
            item = WorkItem(
                prompt=history + prompt.tokens,
                max_tokens=own_limit or workload.max_tokens or recorded or DEFAULT_MAX_TOKENS,
                at_ns=turn_time(config, start_ns, turn),
                stop_tokens=stop_tokens,
                continues=_continues(len(items) - 1, before, prompt) if before else continues,
                origin=row.origin + (f", turn {turn + 1}" if workload.turns else ""),
            )
            items.append(item)
            before = prompt
        chosen.used(number, *prompt.columns, *filter(None, [column]))
    starts.append(len(items))
    for start, link in zip(starts, chosen.links, strict=False):
        waits_for = tuple(starts[number + 1] - 1 for number in link.waits_for)
        items[start] = replace(items[start], waits_for=waits_for, delay_ns=link.delay_ns)
    return items, chosen


def _continues(index: int, before: Prompt, prompt: Prompt) -> Continues | None:
    """A template may write an earlier turn in another way than it was asked, and then no reply can hit."""
    if prompt.tokens[: len(before.tokens)] != before.tokens:
        return None
    return Continues(index, min(before.reply_tokens, len(prompt.tokens) - len(before.tokens)))
