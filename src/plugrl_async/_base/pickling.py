"""Pickle the user's own functions and classes for our helpers, with the names of their files.

cloudpickle drops those, and then tracebacks, warnings and log records cannot show their source.
"""

import io
from collections import ChainMap
from types import CodeType
from typing import Any

import cloudpickle


def _reduce_code(code: CodeType) -> Any:
    return _code_in, (code.co_filename, *cloudpickle.Pickler.dispatch_table[CodeType](code))


def _code_in(filename: str, make: Any, arguments: Any) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


class Pickler(cloudpickle.Pickler):
    dispatch_table = ChainMap({CodeType: _reduce_code}, *cloudpickle.Pickler.dispatch_table.maps)


def dumps(value: Any) -> bytes:
    with io.BytesIO() as file:
        Pickler(file, 5).dump(value)
        return file.getvalue()
