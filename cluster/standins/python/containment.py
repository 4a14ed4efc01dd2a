"""Keeps simulated threads from signalling or ending any real process, as servers do on an error."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from cluster.standins.host import Host
from cluster.standins.patching import nothing, simulate, simulate_around
from cluster.standins.world import ProcessEnded, this_thread, unsimulated, unsupported

_FORKS = ("os:fork", "multiprocessing.process:BaseProcess.start")
_POPEN_METHODS = ("wait", "communicate", "send_signal")
_ENDS_A_PROCESS = ("os:killpg", "os:_exit", "os:abort", "signal:raise_signal", "signal:pthread_kill")


def _ends(name: str) -> Callable[..., NoReturn]:
    def standin(*_: object) -> NoReturn:
        raise ProcessEnded(f"it called {name.replace(':', '.')}")

    return standin


def _kill(real: Callable[[int, int], None], pid: int, number: int) -> None:
    """psutil signals through this too. Signal 0 only asks whether the process exists."""
    if number:
        raise ProcessEnded("it called os.kill")
    real(pid, 0)


def _fork(*_: object, **__: object) -> NoReturn:
    unsupported("a forked process or one from `multiprocessing`")


def _start_program(real: Callable[..., None], child: Any, *arguments: Any, **keywords: Any) -> None:
    """A program really runs, in real time, and ends with its worker."""

    def end() -> None:
        child.kill()
        child.wait()

    process = this_thread().process
    unsimulated(real, child, *arguments, **keywords)
    process.at_exit[child] = end
    if Host in process.attached:
        process.attached[Host].reached_outside("started a process")


@cache
def install_containment() -> None:
    simulate_around(
        {
            "os:kill": _kill,
            "subprocess:Popen.__init__": _start_program,
            **{f"subprocess:Popen.{method}": unsimulated for method in _POPEN_METHODS},
        }
    )
    simulate(
        {
            **{name: _ends(name) for name in _ENDS_A_PROCESS},
            **dict.fromkeys(_FORKS, _fork),
            "signal:signal": nothing,
            "atexit:register": lambda function, *_, **__: (
                function
            ),  # or each run's caches would live until exit
        }
    )
