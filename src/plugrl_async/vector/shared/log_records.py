"""Bring what envs log in a worker to the handlers of `logging`, and loguru's sinks, in the parent.

Only the parent writes, so that lines never mix and a rotating file has one owner.
"""

import logging
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from plugrl_async.vector.shared.messages import dumps

Send = Callable[..., bool]  # sends a function and its arguments to the parent, if it can
_PLAIN = (str, int, float, type(None))
_LOGURU_FIELDS = ("time", "name", "module", "function", "line", "file", "process", "thread")


class LogSetup:
    def __init__(self) -> None:
        """In the parent."""
        self._loggers = {
            name: (x.level, x.propagate, x.disabled, bool(x.handlers))
            for name, x in _loggers().items()
        }
        # Another class of logger is left for its library to make.
        self._plain = {name for name, x in _loggers().items() if type(x) is logging.Logger}
        self._off_up_to = logging.root.manager.disable
        self._has_warnings = getattr(logging, "_warnings_showwarning", None) is not None
        self._loguru_level = _loguru_level()

    def drop_inherited_handlers(self) -> None:
        """In a worker that is a fork. None is closed, as that may rotate the parent's file."""
        self._dropped: list[Any] = []
        for name in [name for name, (*_, handles) in self._loggers.items() if handles]:
            logger = logging.getLogger(name)
            self._dropped.append(logger.handlers)
            logger.handlers = []
        if self._loguru_level is not None:
            core = sys.modules["loguru"].logger._core  # noqa: SLF001
            self._dropped.append(core.handlers)
            core.handlers = {}

    def apply(self, send: Send) -> None:
        """In a worker, and again after imports, which may undo it."""
        logging.disable(self._off_up_to)
        logging.captureWarnings(self._has_warnings)
        for name in self._loggers.keys() & (self._plain | _loggers().keys()):
            logger = logging.getLogger(name)
            level, logger.propagate, logger.disabled, handles = self._loggers[name]
            if level != logger.level:
                logger.setLevel(level)
            if handles and not any(isinstance(x, _Forwarder) for x in logger.handlers):
                logger.addHandler(_Forwarder(name, send))
        self.follow_loguru(send)

    def follow_loguru(self, send: Send) -> None:
        """Once an env has imported it."""
        if "loguru" in sys.modules and self._loguru_level is not None:
            logger, level, self._loguru_level = (
                sys.modules["loguru"].logger,
                self._loguru_level,
                None,
            )
            with suppress(ValueError):
                logger.remove(0)  # the one to stderr, with which it starts
            logger.add(partial(_forward_loguru, send), level=level, format="{message}")


def _loggers() -> dict[str, logging.Logger]:
    named = dict(logging.root.manager.loggerDict).items()
    return {"": logging.root} | {name: x for name, x in named if isinstance(x, logging.Logger)}


class _Forwarder(logging.Handler):
    """Stands for the handlers that one logger has in the parent."""

    def __init__(self, logger: str, send: Send) -> None:
        super().__init__()
        self._logger, self._send = logger, send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            # Some libraries add a handler as they are imported. Both processes then have that
            # handler, and must not both print the record.
            served = [*map(_destination, logging.getLogger(self._logger).handlers)]
            if not self._send(_emit, self._logger, _packed(fields), served):
                print(self.format(record), file=sys.stderr)
        except Exception:
            self.handleError(record)


def _destination(handler: logging.Handler) -> tuple[str, str | None]:
    return type(handler).__qualname__, getattr(handler, "baseFilename", None)


def _emit(logger: str, fields: dict[str, Any], served: list[Any]) -> None:
    record = logging.makeLogRecord(_unpacked(fields))
    if logging.getLogger(record.name).filter(record):
        for handler in logging.getLogger(logger).handlers:
            if record.levelno >= handler.level and _destination(handler) not in served:
                handler.handle(record)


def _loguru_level() -> int | None:
    """The lowest that a sink takes, or None if the sinks are still those it starts with."""
    core = getattr(getattr(sys.modules.get("loguru"), "logger", None), "_core", None)
    return None if core is None or [*core.handlers] == [0] else min(core.min_level, 1000)


def _forward_loguru(send: Send, line: Any) -> None:
    record, text = line.record, line.removesuffix("\n")  # with the traceback, if there is one
    fields = _packed({name: record[name] for name in _LOGURU_FIELDS})
    level = record["level"].name, record["level"].no
    if not send(_emit_loguru, level, text, fields, _packed(record["extra"])):
        print(text, file=sys.stderr)


def _emit_loguru(level: tuple[str, int], text: str, fields: Any, extra: Any) -> None:
    from loguru import logger

    patched = logger.bind(**_unpacked(extra)).patch(lambda x: x.update(_unpacked(fields)))  # type: ignore[typeddict-item]
    try:
        patched.log(level[0], text)
    except ValueError:  # a level that only the worker has
        patched.log(level[1], text)


def _packed(fields: dict[str, Any]) -> dict[str, Any]:
    """A field that cannot reach the parent arrives as its text."""
    packed = dict(fields)
    for name, value in fields.items():
        if type(value) not in _PLAIN:
            packed[name] = (b"", str(value))
            with suppress(Exception):
                packed[name] = (dumps(value), str(value))
    return packed


def _unpacked(packed: dict[str, Any]) -> dict[str, Any]:
    fields = dict(packed)
    for name, value in packed.items():
        if type(value) is tuple:
            fields[name] = value[1]
            with suppress(Exception):
                fields[name] = pickle.loads(value[0])
    return fields
