"""Read options from a TOML or YAML file, and turn them into command-line arguments."""

import dataclasses
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from plugrl_async._base.flags import literal
from plugrl_async.cli.options import options_of
from plugrl_async.errors import ConfigError

_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", type(None): "nothing"}
_KINDS |= dict.fromkeys((str, Path), "text, in quotes if it looks like something else")


def read_config(path: Path) -> dict[str, Any]:
    """Flat options, such as {"env.name": "CartPole-v1"}, with dashes in their names."""
    kinds = {suffix.lower() for suffix in path.suffixes} & {".toml", ".yaml", ".yml"}
    if len(kinds) != 1:
        raise ConfigError(f"The config file {path} must end in .toml, .yaml or .yml.")
    try:
        tree = tomllib.loads(path.read_text("utf-8-sig")) if ".toml" in kinds else _read_yaml(path)
    except OSError as error:
        raise ConfigError(f"The config file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it with that encoding.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be parsed: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict) or not tree:
        raise ConfigError(f"{path} must hold options by name, such as `num_envs: 8`.")
    flat: dict[str, Any] = {}
    for key, value in _flatten(tree, ""):
        if key in flat:
            raise ConfigError(f"{path} sets {key} twice. Keep one.")
        flat[key] = value
    return flat


def _read_yaml(path: Path) -> Any:
    import yaml

    data = path.read_bytes()
    try:
        _refuse_traps(yaml.compose(data, yaml.SafeLoader))
        return yaml.safe_load(data)
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{error}. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _refuse_traps(node: Any, in_keywords: bool = False) -> None:
    """Raise for what the library reads without a word, but not as its writer meant it."""
    if node is None:
        return
    line = f"line {node.start_mark.line + 1}"
    if node.id == "mapping":
        keys = [key.value for key, _ in node.value]
        for key, value in node.value:
            if keys.count(key.value) > 1:
                raise ValueError(f"it sets {key.value} twice. Keep one.")
            _refuse_traps(value, in_keywords or _holds_keywords(str(key.value)))
    elif node.id == "sequence":
        for item in node.value:
            _refuse_traps(item, in_keywords)
    elif node.style is None and re.fullmatch(r"[-+]?0\d+", node.value):
        raise ValueError(f"{node.value} in {line} may be octal. Drop the 0, or put it in quotes.")
    elif in_keywords and node.style is None and _is_exponent_read_as_text(node):
        raise ValueError(
            f"YAML reads {node.value} in {line} as text. Write a number as in 1.0e-3 or 1.0e+6, "
            "and text in quotes."
        )


def _is_exponent_read_as_text(node: Any) -> bool:
    return node.tag.endswith(":str") and bool(re.fullmatch(r"[-+]?[\d.]+[eE][-+]?\d+", node.value))


def _holds_keywords(name: str) -> bool:
    """Whether an option is a table whose keys are the user's own, such as env.kwargs."""
    return name.lower().endswith(("kwargs", "randomize"))


def _flatten(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        name = prefix + str(key).lstrip("-").lower().replace("_", "-")
        if isinstance(value, dict) and not _holds_keywords(name):
            yield from _flatten(value, f"{name}.")
        else:
            yield name, value


def _hints(kind: type) -> dict[str, Any]:
    return {option.name: option.hint for option in options_of(kind)}


def as_arguments(config: Mapping[str, Any], kind: type, path: Path) -> list[str]:
    known, arguments = _hints(kind), []
    for key, value in config.items():
        if key not in known:
            near = get_close_matches(key, known, 1) or [k for k in known if k.endswith(f".{key}")]
            hint = f"Did you mean {near[0]}?" if near else "--help lists the options."
            raise ConfigError(f"{path} has the unknown key {key!r}. {hint}")
        if dataclasses.is_dataclass(hint := known[key]):
            if value is not None:
                raise ConfigError(f"In {path}, {key} is a section. Set keys such as {key}.name.")
        elif isinstance(value, dict):
            arguments.append(f"--{key}={_spell_table(value, key, path)}")
        elif (words := _spell(value, hint)) is None:
            raise ConfigError(f"In {path}, {key} must be {_describe(hint)}, not {value!r}.")
        elif hint is bool:
            section, dot, name = key.rpartition(".")
            if words == ["True"]:
                arguments.append(f"--{key}")
            elif not name.startswith("no-"):  # such an option has no opposite, and is off
                arguments.append(f"--{section}{dot}no-{name}")
        else:
            arguments += [f"--{key}={words[0]}"] if len(words) == 1 else [f"--{key}", *words]
    return arguments


def _spell_table(table: dict[Any, Any], key: str, path: Path) -> str:
    for spell in (repr, json.dumps):  # the first lacks infinity, and the second keys but text
        with suppress(TypeError, ValueError):
            if repr(literal(text := spell(table))) == repr(table) and text != literal(text):
                return text
    raise ConfigError(f"In {path}, {key} must hold plain values. Put a date in quotes.")


def _spell(value: Any, hint: Any) -> list[str] | None:
    """The words that give an option this value. None if its type has no such value."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return next((x for part in parts if (x := _spell(value, part)) is not None), None)
    if origin in (tuple, list):
        single = [] if value is None else [value]
        items = value if isinstance(value, list) else single
        hints = parts if origin is tuple and ... not in parts else parts[:1] * len(items)
        spelled = [_spell(item, part) for item, part in zip(items, hints)]
        fits = len(items) == len(hints) and None not in spelled
        return [word for words in spelled for word in words or ()] if fits else None
    if origin is Literal:
        # YAML reads the choices `on` and `off` as truth values.
        choice = {True: "on", False: "off"}[value] if isinstance(value, bool) else value
        return [str(choice)] if choice in parts else None
    if hint not in _KINDS:  # a type of the user's own, which the parser of arguments knows best
        return [*map(str, value if isinstance(value, list) else [value])]
    return _spell_plain(value, hint)


def _spell_plain(value: Any, hint: type) -> list[str] | None:
    if hint in (int, float) and isinstance(value, str):  # such as 1e6, which is text to YAML
        value = literal(value)
    if hint is bool and isinstance(value, str):
        value = _BOOLS.get(value.lower())
    if hint is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if hint is Path and isinstance(value, str):
        return [str(Path(value).expanduser())]
    if hint is type(None) and isinstance(value, str) and value.lower() == "none":
        value = None  # TOML has no other way to say it
    return [str(value)] if type(value) is hint or (hint, type(value)) == (float, int) else None


def _describe(hint: Any) -> str:
    origin, parts = get_origin(hint), [x for x in get_args(hint) if x not in (..., type(None))]
    if origin is Literal:
        return " or ".join(map(str, parts))
    if origin in (tuple, list):
        count = f"{len(parts)} " * (len(parts) > 1)
        return f"a list of {count}values, each {_describe(parts[0])}"
    return ", or ".join(map(_describe, parts)) if parts else _KINDS.get(hint, str(hint))


def spell_optional_flags(words: list[str], kind: type) -> list[str]:
    """Let an option that is true, false or left out be given as --x, --no-x or --x false."""
    meanings: dict[str, tuple[str, bool]] = {}
    for key in [key for key, hint in _hints(kind).items() if hint == bool | None]:
        section, dot, name = key.rpartition(".")
        meanings |= {f"--{key}": (key, True), f"--{section}{dot}no-{name}": (key, False)}
    spelled, left = [], list(words)
    while left:
        flag, equals, value = (word := left.pop(0)).partition("=")
        if (meaning := meanings.get(flag.replace("_", "-"))) is None:
            spelled.append(word)
            continue
        key, given = meaning
        if given and not equals and left and left[0].lower() in (*_BOOLS, "none"):
            equals, value = "=", left.pop(0)
        spelled.append(f"--{key}={_BOOLS.get(value.lower(), value) if equals else given}")
    return spelled


def spell_numbers(words: list[str], kind: type) -> list[str]:
    """Let a count be written as 1e6, as in a config file, and say plainly what is no number."""
    hints, spelled = _hints(kind), list(words)
    for k, word in enumerate(words):
        flag, equals, value = word.partition("=")
        hint = hints.get(flag[2:].replace("_", "-")) if flag.startswith("--") else None
        if hint not in (int, float, int | None, float | None) or not (equals or words[k + 1 :]):
            continue
        value = value if equals else words[k + 1]
        if (found := _spell(value, hint)) is not None:
            spelled[k + (not equals)] = f"{flag}={found[0]}" if equals else found[0]
        elif not _is_number(value, float if hint in (float, float | None) else int):
            raise ConfigError(f"{flag} must be {_describe(hint)}, not {value!r}.")
    return spelled


def _is_number(text: str, kind: type) -> bool:
    """Also those that are no literals, such as inf and 007."""
    with suppress(ValueError):
        return kind(text) is not None
    return False
