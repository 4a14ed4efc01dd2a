"""The process that runs the servers, the router and the suite. It stops when its parent closes the link.

Its argument is that link's descriptor. It sends the result so far after each case, and any error.
"""

import asyncio
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from cluster.driver.experiment import Experiment
from cluster.protocol.errors import InputError, RunError, cause_in_words
from cluster.routers.isolation import bring_loopback_up
from cluster.routers.servers.fleet import running_fleet
from cluster.routers.suite import Suite


async def _run(parent: Connection, experiment: Experiment, folder: Path) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task and experiment.config.router

    def stop() -> None:
        loop.remove_reader(parent.fileno())
        task.cancel()

    loop.add_reader(parent.fileno(), stop)
    if experiment.config.router.isolate:
        bring_loopback_up()
    async with running_fleet(experiment.config, experiment.layout, folder / "logs") as fleet:
        await Suite(experiment, fleet, folder, parent.send).run()


def main() -> None:
    parent = Connection(int(sys.argv[1]))
    with suppress(asyncio.CancelledError, BrokenPipeError):
        try:
            asyncio.run(_run(parent, *parent.recv()))
        except Exception as error:
            traceback.print_exc()
            parent.send(error if isinstance(error, InputError) else RunError(cause_in_words(error)))


if __name__ == "__main__":
    main()
