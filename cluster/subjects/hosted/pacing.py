"""Lets an engine's loop rest where the real one would spin, so that a long wait costs few steps."""

from collections.abc import Callable

from cluster.standins.world import this_thread, wait_until
from cluster.subjects.hosted.node import HostedNode

_MOST_IDLE_STEPS = 6  # that change nothing before the loop rests, if each wakes a thread
_MOST_CONNECTOR_STEPS = 40  # steps in a row that only serve a connector, before the loop slows to one a tick


class Pacer:
    def __init__(self, node: HostedNode, has_input: Callable[[], object], stages: int = 1) -> None:
        self._node, self._has_input = node, has_input
        # One more than the steps in flight is enough for a report to come back and be acted on.
        self._idle_steps = node.config.engine.steps_in_flight + stages
        self._idle = self._connector_steps = self._events = 0

    def before_step(self, took_input: bool) -> None:
        self._node.out.want_tick()
        self._events = self._node.events_seen
        if took_input:
            self._connector_steps = 0

    def after_step(self, ran_model: bool, changed: bool, asked: bool = False) -> None:
        """Returns when another step is worth taking. `asked` says that a connector put off its answer to a
        look-up. That answer may go stale within a tick, so the step that asks is followed by another."""
        self._connector_steps = 0 if ran_model else self._connector_steps + changed
        if self._connector_steps > _MOST_CONNECTOR_STEPS:
            self._await_tick()
        woke_threads = not changed and self._let_threads_run()
        self._idle = 0 if changed or self._events != self._node.events_seen else self._idle + 1
        if self._idle >= (_MOST_IDLE_STEPS if woke_threads else self._idle_steps):
            self._idle = _MOST_IDLE_STEPS - 2 * asked if self._rest() else 0

    def _let_threads_run(self) -> bool:
        """Says whether the step gave the connector's threads work, whose result the next step may take."""
        me, process = this_thread(), self._node.host.process
        others = [thread for each in process.world.processes if each.alive for thread in each.threads]
        if not any(thread is not me and thread.until and thread.until() for thread in others):
            return False
        wakings = process.wakings
        wait_until(None, 0, exact=True)
        return process.wakings != wakings

    def _await_tick(self) -> None:
        """A connector that never runs out of work would otherwise fill every wait with thousands of steps."""
        node, routine = self._node, self._node.routine_events
        node.out.want_tick()
        wait_until(lambda: self._has_input() or node.routine_events != routine)

    def _rest(self) -> bool:
        """Until the next event. Says whether all were routine, which is worth a single step."""
        node = self._node
        events, routine = node.events_seen, node.routine_events
        wait_until(lambda: node.events_seen != events)
        return node.events_seen - events == node.routine_events - routine
