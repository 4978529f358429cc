"""Keyword arguments that were typed on a command line or in a config file."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from plugrl_async.errors import ConfigError


def literal(text: str) -> Any:
    """A JSON or Python literal's value, or else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return text


def read_keywords(given: Mapping[str, Any] | Iterable[str], flag: str) -> dict[str, Any]:
    """Each word is key=value, or an object in JSON."""
    if isinstance(given, Mapping):
        return dict(given)
    keywords: dict[str, Any] = {}
    for word in [given] if isinstance(given, str) else given:
        key, equals, value = word.partition("=")
        found = {key: literal(value)} if equals and key.isidentifier() else literal(word)
        if not (isinstance(found, dict) and all(isinstance(key, str) for key in found)):
            raise ConfigError(f"{flag} takes words such as g=9.8, or a JSON object, not {word!r}.")
        keywords |= found
    return keywords
