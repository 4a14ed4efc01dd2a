"""A loopback relay that stands for a network: it can break a connection and deliver its bytes late."""

import math
import select
import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, target):
        self.dialled_in_vain = threading.Event()
        self._target = target
        self._server = socket.create_server(("127.0.0.1", 0))
        self.where = self._server.getsockname()
        self._budget = math.inf
        self._for_good = False
        self._late = None
        self._sockets = [self._server]
        threading.Thread(target=self._accept, daemon=True).start()

    def break_after(self, size, for_good=False):
        """After this many more bytes, the caller sees its connection end and the target does not."""
        self._budget, self._for_good = size, for_good

    def deliver_late(self):
        """Give the target what was under way at the break, and wait until it has dealt with that."""
        target, data = self._late
        with suppress(OSError):
            target.sendall(data)
            target.shutdown(socket.SHUT_WR)
            while target.recv(1 << 16):
                pass

    def close(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(caller := self._server.accept()[0])
                if self._late and self._for_good:
                    self.dialled_in_vain.set()
                    continue
                self._sockets.append(target := socket.create_connection(self._target))
                threading.Thread(target=self._pass_on, args=(caller, target), daemon=True).start()

    def _pass_on(self, caller, target):
        with suppress(OSError, ValueError):
            while self._budget > 0:
                source = select.select([caller, target], [], [])[0][0]
                if not (data := source.recv(min(1 << 16, self._budget))):
                    return
                self._budget -= len(data)
                (target if source is caller else caller).sendall(data)
            self._budget = math.inf
            self._late = target, caller.recv(1 << 16) if source is caller else b""
            caller.shutdown(socket.SHUT_RDWR)
