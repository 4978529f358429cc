"""Bring an env's exception to the parent, as intact as it can be."""

import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from plugrl_async.vector.shared.messages import dumps

DEBUG_HINT = "A worker has no terminal. With backend='inline', envs run in the calling thread."
FORK_HINT = (
    "These workers are not forks of your process, so they lack its locks, queues, patches and "
    'globals. Where that is safe, context="fork" gives them those.'
)
_senders: "WeakValueDictionary[int, ErrorSender]" = WeakValueDictionary()  # by an exception's id


@dataclass(frozen=True)
class Raised:
    text: str  # the traceback
    _key: int = 0
    _pickles: tuple[bytes, ...] = ()  # the exception, then its classes with all that it holds

    def exception(self) -> BaseException | None:
        for data in self._pickles:
            with suppress(Exception):
                if isinstance(form := pickle.loads(data), BaseException):
                    return form
                error = blank(form[0])
                error.args = form[1]
                vars(error).update(form[2])
                return error
        sender = _senders.pop(self._key, None)
        return None if sender is None else sender.unclaimed.pop(self._key, None)


class ErrorSender:
    """A worker's. In the parent's own process it hands over the very exception, not a copy.

    An exception holds its frames, and so the envs and the shared memory. If the parent closes
    before it has claimed one, that is freed together with the worker.
    """

    def __init__(self, own_process: bool) -> None:
        self._own_process = own_process
        self.unclaimed: dict[int, BaseException] = {}

    def pack(self, error: BaseException) -> Raised:
        text = "".join(traceback.format_exception(error))
        if not self._own_process:
            self.unclaimed[id(error)], _senders[id(error)] = error, self
            return Raised(text, id(error))
        # Many exceptions cannot be unpickled, as their constructors do not take their `args`.
        forms: list[object] = [error, (type(error), error.args, vars(error))]
        with suppress(Exception):
            forms += [(kind, (str(error),), {}) for kind in type(error).__mro__[:-1]]
        pickles = []
        for form in forms:
            with suppress(Exception):
                pickles.append(dumps(form))
        return Raised(text + DEBUG_HINT * ('bdb.py"' in text), 0, tuple(pickles))


def blank(kind: type[BaseException]) -> BaseException:
    """An instance, made without its class's constructor."""
    built_in: list[Any] = [base for base in kind.__mro__ if base.__module__ == "builtins"]
    return max(built_in, key=lambda base: base.__basicsize__).__new__(kind)
