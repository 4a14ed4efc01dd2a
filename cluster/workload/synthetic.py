"""Requests made up from the lengths and rate in `workload.synthetic`."""

import random
from itertools import count

from cluster.protocol.config import Config
from cluster.protocol.workload import Continues, Synthetic, WorkItem
from cluster.workload.arrival_times import arrival_times, turn_time
from cluster.workload.lazy_prompt import LazyPrompt, Segment, TokenSource


def synthetic_items(config: Config, source: TokenSource) -> list[WorkItem]:
    """With `turns`, each of `requests` is a conversation, whose prompt grows by a reply and a new message."""
    workload = config.workload
    synthetic = workload.synthetic or Synthetic()
    rng = random.Random(f"lengths {config.seed}")
    names = count(synthetic.prefixes)

    def length(bounds: int | tuple[int, ...]) -> int:
        tokens = bounds if isinstance(bounds, int) else rng.randint(*bounds)
        return max(1, round(tokens * workload.length_scale))

    items: list[WorkItem] = []
    total = min(synthetic.requests, workload.limit or synthetic.requests)
    for number, start_ns in enumerate(arrival_times(config, total)):
        history: list[Segment] = []
        if synthetic.prefix_tokens:
            history.append((rng.randrange(synthetic.prefixes), length(synthetic.prefix_tokens)))
        for turn in range(workload.turns or 1):
            history.append((next(names), length(synthetic.prompt_tokens)))
            item = WorkItem(
                prompt=LazyPrompt(source, tuple(history)),
                max_tokens=length(synthetic.output_tokens),
                at_ns=turn_time(config, start_ns, turn),
                continues=Continues(len(items) - 1, items[-1].max_tokens) if turn else None,
                origin=f"synthetic {number}" + (f", turn {turn + 1}" if workload.turns else ""),
            )
            items.append(item)
            history.append((next(names), item.max_tokens))
    return items
