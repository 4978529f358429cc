"""List a command's options, with their types, defaults and descriptions."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, get_type_hints


class Option(NamedTuple):
    """One field of a command, or of a dataclass inside it."""

    name: str  # as in its flag, such as "env.max-episode-steps"
    hint: Any
    owner: type
    field: "dataclasses.Field[Any]"

    @property
    def is_section(self) -> bool:
        return dataclasses.is_dataclass(self.hint) and isinstance(self.hint, type)

    @property
    def default(self) -> Any:
        """`dataclasses.MISSING` if it must be given."""
        factory = self.field.default_factory
        return self.field.default if factory is dataclasses.MISSING else factory()


def options_of(kind: type, prefix: str = "") -> Iterator[Option]:
    hints = get_type_hints(kind)
    for field in dataclasses.fields(kind):
        option = Option(prefix + field.name.replace("_", "-"), hints[field.name], kind, field)
        yield option
        if option.is_section:
            yield from options_of(option.hint, f"{option.name}.")


def descriptions_in(kind: type) -> dict[str, str]:
    """By field: its docstring, its line in its class's docstring, or a comment at it."""
    from docstring_parser import parse_from_object

    found: dict[str, str] = {}
    for base in reversed(kind.__mro__[:-1]):
        with suppress(OSError, TypeError, IndexError):  # a class without source
            source = inspect.getsource(base)
            for above, name, beside in re.findall(_COMMENTED_FIELD, source):
                found |= {name: beside or above} if beside or above else {}
            said = parse_from_object(base).params
            found |= {x.arg_name: " ".join(x.description.split()) for x in said if x.description}
    return found


_COMMENTED_FIELD = re.compile(r"(?:^    # (.*)\n)?^    (\w+): .*?(?:  # (?!type:)(.*))?$", re.M)
