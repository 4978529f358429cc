"""Bring an env's exception to the parent, as intact as it can be."""

import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from plugrl_async.vector.shared.messages import dumps

DEBUG_HINT = "A worker has no terminal. With backend='inline', envs run in the calling thread."
FORK_HINT = (
    "These workers are not forks of your process, so they lack its locks, queues, patches and "
    'globals. Where that is safe, context="fork" gives them those.'
)
_unclaimed: dict[int, BaseException] = {}  # from workers inside the parent's own process


@dataclass(frozen=True)
class Raised:
    text: str  # the traceback
    _key: int = 0
    _pickles: tuple[bytes, ...] = ()  # the exception, then its classes with all that it holds

    @classmethod
    def of(cls, error: BaseException, own_process: bool) -> "Raised":
        text = "".join(traceback.format_exception(error))
        if not own_process:
            _unclaimed[id(error)] = error
            return cls(text, id(error))
        # Many exceptions cannot be unpickled, as their constructors do not take their `args`.
        forms: list[object] = [error, (type(error), error.args, vars(error))]
        with suppress(Exception):
            forms += [(kind, (str(error),), {}) for kind in type(error).__mro__[:-1]]
        pickles = []
        for form in forms:
            with suppress(Exception):
                pickles.append(dumps(form))
        return cls(text + DEBUG_HINT * ('bdb.py"' in text), 0, tuple(pickles))

    def exception(self) -> BaseException | None:
        for data in self._pickles:
            with suppress(Exception):
                if isinstance(form := pickle.loads(data), BaseException):
                    return form
                error = blank(form[0])
                error.args = form[1]
                vars(error).update(form[2])
                return error
        return _unclaimed.pop(self._key, None)


def blank(kind: type[BaseException]) -> BaseException:
    """An instance, made without its class's constructor."""
    built_in: list[Any] = [base for base in kind.__mro__ if base.__module__ == "builtins"]
    return max(built_in, key=lambda base: base.__basicsize__).__new__(kind)
