"""Lets SGLang's loop rest where the real one would spin, so that a long wait costs few passes."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from cluster.standins.python.clock import sleep
from cluster.standins.world import this_thread, wait_until
from cluster.subjects.hosted.node import HostedNode
from cluster.subjects.sglang.model.ranks import rank_number
from cluster.subjects.sglang.model.server import Launch, Server

_POLL_S = 0.01  # a shorter sleep is a loop that waits for news
_FIRST_NAP_S, _LONGEST_NAP_S = 1, 60
_MOST_COPY_PASSES = 100  # that only move KV to or from the host, with no input or forward pass between


class PacedServer(Server):
    """It runs until its queues stop changing, then naps until there is news."""

    def __init__(self, node: HostedNode, on_output: Callable[[Any], None], launch: Launch) -> None:
        super().__init__(on_output, launch)
        self._node = node
        self._state: object = None
        self._polls_left = 1  # passes that it may take to look at everything once
        self._nap_s = _FIRST_NAP_S
        self._news_at_waking = Counter[int]()  # by rank
        self._copy_passes, self._copy_passes_since, self._events_seen = 0, (0, 0), 0

    def sleep(self, seconds: float) -> None:
        in_loop = this_thread() in self.loops
        if seconds >= _POLL_S or (seconds and not in_loop):
            sleep(seconds)
        elif not in_loop:
            seen = self._node.events_seen
            wait_until(lambda: self._node.events_seen != seen)
        elif seconds:
            self._nap_within_a_pass()

    def _nap_within_a_pass(self) -> None:
        """News that woke another rank may have come before this one got here."""
        rank = rank_number()
        if len(self.loops) == 1 or self._news_at_waking[rank] == self._news():
            self._nap()
        self._news_at_waking[rank] = self._news()

    def wait_for_pass(self) -> None:
        self._pace_copy_passes()
        scheduler, polls = (
            self.scheduler,
            self.ranks[0].context.server_args.disaggregation_decode_polling_interval,
        )
        sizes = tuple(map(len, scheduler.request_lists().values()))
        state = (self._news(), scheduler.forward_ct, len(scheduler.inflight_steps), sizes)
        if state != self._state or self._inbox:
            self._state, self._polls_left, self._nap_s = state, polls, _FIRST_NAP_S
        elif self._polls_left > 1:
            self._polls_left -= 1
        else:
            self._nap(has_timeouts=any(sizes))
            self._state, self._polls_left = (self._news(), *state[1:]), polls

    def _nap(self, has_timeouts: bool = True) -> None:
        """Ever longer, so a timeout is noticed late by at most its own length."""
        seen = self._news()
        wait_until(lambda: self._news() != seen, self._nap_s if has_timeouts else None, exact=True)
        woken = self._news() > seen + (len(self.loops) == 1)  # a lone loop's own turn counts too
        self._nap_s = _FIRST_NAP_S if woken else min(2 * self._nap_s, _LONGEST_NAP_S)

    def _pace_copy_passes(self) -> None:
        """A small copy takes almost no virtual time, so a loop of them would keep a livelock from being
        seen."""
        since, events = (self._orders, self.scheduler.forward_ct), self._events()
        copied = events != self._events_seen
        self._copy_passes = self._copy_passes + copied if since == self._copy_passes_since else 0
        self._copy_passes_since, self._events_seen = since, events
        if copied and self._copy_passes > _MOST_COPY_PASSES:
            wait_until(lambda: self._inbox, _FIRST_NAP_S, exact=True)

    def _news(self) -> int:
        """Counts whatever could let the loop make progress: events, and the turns of its other threads.
        The loops of several ranks wake each other all the time, which is no news."""
        among_ranks = sum(loop.slices for loop in self.loops) if len(self.loops) > 1 else 0
        return self._orders + self._events() + self.loops[0].process.slices - among_ranks

    def _events(self) -> int:
        """The work that its device has ended."""
        return sum(stream.ended for stream in self._node.host.streams.all)
