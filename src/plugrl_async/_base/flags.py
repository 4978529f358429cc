"""What users type as options: name and check them by their flags, and read keyword arguments."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from plugrl_async.errors import ConfigError


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_above(floor: int, options: object, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not value > floor:
            bound = "above 0" if floor == 0 else "0 or more"
            raise ConfigError(f"{flag_of(prefix + name)} must be {bound}, not {value}.")


def literal(text: str) -> object:
    """A JSON or Python literal's value, or else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return text


def read_keywords(
    given: Mapping[str, Any] | Iterable[str], flag: str, example: str = "g=9.8"
) -> dict[str, Any]:
    """Each word is key=value, or an object in JSON."""
    if isinstance(given, Mapping):
        return dict(given)
    keywords: dict[str, Any] = {}
    for word in [given] if isinstance(given, str) else given:
        key, equals, value = word.partition("=")
        found = {key: literal(value)} if equals and key.isidentifier() else literal(word)
        if not (isinstance(found, dict) and all(isinstance(key, str) for key in found)):
            raise ConfigError(
                f"{flag} takes words such as {example}, or a JSON object, not {word!r}."
            )
        keywords |= found
    return keywords
