"""The set of live workers, and the reading of their sockets."""

import pickle
import time
from collections.abc import Callable
from typing import Any

from plugrl_async._base.polling import poller
from plugrl_async.vector import channel
from plugrl_async.vector.launch import Handle

_READ = 1 << 16


class Crew:
    def __init__(
        self,
        on_ids: Callable[[bytes], None],
        on_event: Callable[..., None],
        on_gone: Callable[[Handle], None],
        on_change: Callable[[], None],
    ) -> None:
        self.handles: list[Handle] = []
        self.on_ids, self.on_event, self.on_gone = on_ids, on_event, on_gone
        self._on_change = on_change
        self._index()

    def add(self, handle: Handle) -> None:
        self._on_change()
        self.handles = [*self.handles, handle]
        self._index()

    def remove(self, handle: Handle) -> None:
        self._on_change()
        self.handles = [other for other in self.handles if other is not handle]
        self._index()

    def _index(self) -> None:
        self.bells = {handle.commands.fileno(): handle for handle in self.handles}
        self.lines = {handle.results.fileno(): handle for handle in self.handles}
        self._poll_bells = poller(self.bells)
        self._poll_all = poller([*self.bells, *self.lines])

    def absorb(self, sleep: float, on_results: bool) -> None:
        """Sleep until a bell rings, or with `on_results` until anything comes. Then read."""
        for handle in self.handles:
            if handle.unsent:
                handle.push()
                sleep = min(sleep, 0.001)
        if sleep and not on_results:
            self._poll_bells(sleep * 1000)
            sleep = 0
        bells, lines, gone = self.bells, self.lines, []
        events = self._poll_all(sleep * 1000)
        # Bells first: one that is swallowed must not announce a result that we then leave unread.
        for fd, _ in events:
            if fd in bells:
                if not bells[fd].listen():
                    gone.append(bells[fd])
                self.read(bells[fd])
        for fd, _ in events:
            if fd in lines:
                self.read(lines[fd])
        for handle in gone:
            if handle in self.handles:
                self.on_gone(handle)

    def read(self, handle: Handle) -> None:
        while True:
            try:
                data = handle.results.recv(_READ)
            except OSError:
                return
            handle.frames_seen += 1
            for is_pickle, payload in handle.frames.feed(data):
                if is_pickle:
                    self.on_event(handle, *pickle.loads(payload))
                else:
                    self.on_ids(payload)
            if len(data) < _READ:
                return

    def dismiss(self, timeout: float) -> None:
        """Ask every worker to close its envs, and end those that have not in time."""
        self._on_change()
        handles, self.handles = self.handles, []
        strays: dict[Handle, Any] = {h: h.helper.descendants() for h in handles if h.helper}
        deadline = time.monotonic() + timeout
        try:
            for handle in handles:
                handle.post(channel.pickled("close"))
            left = list(handles)
            while left and time.monotonic() < deadline:
                poller(s.fileno() for h in left for s in (h.commands, h.results))(10)
                left = [handle for handle in left if _lingers(handle)]
        finally:
            for handle in handles:
                handle.end(max(0.0, min(0.5, deadline - time.monotonic())), strays.get(handle, ()))


def _lingers(handle: Handle) -> bool:
    handle.push()
    try:
        handle.results.recv(1 << 20)  # unread results must not keep it from closing
    except BlockingIOError:
        pass
    except OSError:
        return False
    return handle.listen() and (handle.helper is None or handle.helper.exit_code() is None)
