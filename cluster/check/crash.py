"""`crash`: no worker dies unless it was killed."""

from cluster.protocol.events import WorkerLost
from cluster.protocol.ids import Address
from cluster.protocol.results import Violation


def check_crash(lost: WorkerLost, killed: set[Address]) -> Violation | None:
    if lost.external or lost.worker in killed:
        return None
    return Violation("crash", f"{lost.worker} died: {lost.cause}", worker=lost.worker.name)
