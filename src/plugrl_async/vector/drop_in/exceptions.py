"""Make our errors instances of a second class, so that `except` clauses for that one catch them."""

from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from plugrl_async.errors import EnvError, PlugRLAsyncError
from plugrl_async.vector.shared.raised import Raised, blank

E = TypeVar("E", bound=PlugRLAsyncError)


def also(error: E, kind: type[Exception], attributes: dict[str, Any] | None = None) -> E:
    kinds: Any = type(error), kind
    both: Any = blank(_subclass(*kinds))
    for name, value in (attributes or {}).items():
        with suppress(AttributeError, TypeError):  # a property
            setattr(both, name, value)
    both.args = error.args
    vars(both).update(vars(error))
    return both


@cache
def _subclass(ours: type[PlugRLAsyncError], theirs: type[Exception]) -> type[Exception]:
    def reduce(self: Exception) -> Any:
        return also, (ours(*self.args), theirs), vars(self)

    members = {"__module__": ours.__module__, "__reduce__": reduce}
    members |= {name: getattr(Exception, name) for name in ("__str__", "__repr__", "__setattr__")}
    return type(ours.__name__, (ours, theirs), members)


def env_error(what: str, ids: tuple[int, ...], raised: Raised, cure: str = "") -> EnvError:
    error = EnvError(f"{what}:\n{raised.text}{cure}".strip(), ids)
    error.__cause__ = raised.exception()
    return error


def also_its_cause(error: EnvError) -> EnvError:
    """Only for errors on their way to the user: we must not take an env's OSError for our own.

    If the env raised in this process, the traceback ends there, for a post-mortem debugger.
    """
    cause = error.__cause__
    # An error that is also a StopIteration would silently end whatever loop or generator the caller
    # is in.
    if not isinstance(cause, Exception) or isinstance(cause, (PlugRLAsyncError, StopIteration)):
        return error
    attributes = dict(vars(cause))
    if isinstance(cause, OSError):
        attributes |= {name: getattr(cause, name) for name in ("errno", "strerror", "filename")}
    for kind in type(cause).__mro__:
        with suppress(Exception):  # not every class can be subclassed
            if issubclass(kind, Exception):
                both = also(error, kind, attributes)
                both.__cause__ = cause
                return both.with_traceback(cause.__traceback__ or error.__traceback__)
    return error
