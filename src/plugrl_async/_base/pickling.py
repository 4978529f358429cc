"""Pickle the user's own functions and classes for our helpers, with the names of their files.

cloudpickle drops those, and then tracebacks, warnings and log records cannot show their source.
"""

import io
import pickle
import sys
from collections import ChainMap
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle


def _reduce_code(code: CodeType) -> Any:
    return _code_in, (code.co_filename, *cloudpickle.Pickler.dispatch_table[CodeType](code))


def _code_in(filename: str, make: Any, arguments: Any) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


class CommonObjects(dict[int, Any]):
    """Objects that a process and its forks both have, by id. Between them, these go by that id.

    A class of the main script would otherwise arrive as a second class, whose instances and enum
    members are not equal to those of the first.
    """

    def __init__(self) -> None:
        _tables[id(self)] = self

    def reduce(self, value: Any) -> tuple[Any, ...]:
        self[id(value)] = value
        return common_object, (id(value),)

    def add_main_script(self) -> None:
        for value in list(vars(sys.modules["__main__"]).values()):
            if isinstance(value, (type, FunctionType)) and value.__module__ == "__main__":
                self[id(value)] = value


_tables: "WeakValueDictionary[int, CommonObjects]" = WeakValueDictionary()


def common_object(key: int) -> Any:
    return next(table[key] for table in list(_tables.values()) if key in table)


class Pickler(cloudpickle.Pickler):
    dispatch_table = ChainMap({CodeType: _reduce_code}, *cloudpickle.Pickler.dispatch_table.maps)
    common: CommonObjects | None = None

    def reducer_override(self, value: Any) -> Any:
        if self.common and id(value) in self.common:
            return self.common.reduce(value)
        return super().reducer_override(value)


def dumps(value: object, common: CommonObjects | None = None) -> bytes:
    with io.BytesIO() as file:
        pickler = Pickler(file, 5)
        pickler.common = common
        pickler.dump(value)
        return file.getvalue()


def under_its_name(value: type | FunctionType) -> Any:
    """What its module has under this class's or function's name, which is where pickle looks."""
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found


def by_value(value: object) -> bytes:
    """For comparing. It has no memo, whose bytes would depend on who else holds an object."""
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()
