"""Read options from a TOML or YAML file, and turn them into command-line arguments."""

import codecs
import dataclasses
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_type_hints

from plugrl_async._base.keywords import literal
from plugrl_async.errors import ConfigError

_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "none")
_KEYWORDS = ("env.kwargs", "policy-kwargs")  # tables whose keys are the user's own


def read_config(path: Path) -> dict[str, Any]:
    """Flat options, such as {"env.name": "CartPole-v1"}, with dashes in their names."""
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"The config file {path} cannot be read: {error.strerror}.") from None
    kinds = {suffix.lower() for suffix in path.suffixes} & {".toml", ".yaml", ".yml"}
    if len(kinds) != 1:
        raise ConfigError(f"The config file {path} must end in .toml, .yaml or .yml.")
    try:
        tree = tomllib.loads(text) if ".toml" in kinds else _read_yaml(text)
    except ValueError as error:
        raise ConfigError(f"{path} cannot be parsed: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict) or not tree:
        raise ConfigError(f"{path} must hold options by name, such as `num_envs: 8`.")
    flat: dict[str, Any] = {}
    for key, value in _flatten(tree, ""):
        if isinstance(value, dict):
            value = json.dumps(value if ".toml" in kinds else _typed(value), default=str)
        if key in flat:
            raise ConfigError(f"{path} sets {key} twice. Keep one.")
        flat[key] = value
    return flat


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")
    # Pasted from a web page, the spaces around a key may be non-breaking.
    return re.sub(r"(?m)^[\w \xa0.-]*[:=][ \xa0]*", lambda key: key[0].replace("\xa0", " "), text)


def _read_yaml(text: str) -> Any:
    """Every value stays text until its option's type is known, so `name: no` is not False."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            mapping = super().construct_mapping(node, deep)
            if len(mapping) != len(node.value):
                keys = [key.value for key, _ in node.value]
                raise ValueError(f"it sets {max(keys, key=keys.count)} twice. Keep one.")
            return {**mapping.pop("<<", {}), **mapping}

    try:
        documents = [document for document in yaml.load_all(text, Loader) if document]
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
    if len(documents) > 1:
        raise ValueError("it holds several documents. Keep one.")
    return documents[0] if documents else {}


def _flatten(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        name = prefix + key.strip().lstrip("-").lower().replace("_", "-")
        if isinstance(value, dict) and name not in _KEYWORDS:
            yield from _flatten(value, f"{name}.")
        else:
            yield name, value


def _typed(value: Any) -> Any:
    """YAML's text, where no option's type says what it means."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    return [*map(_typed, value)] if isinstance(value, list) else literal(value)


def _options(kind: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    hints = get_type_hints(kind)
    for option in dataclasses.fields(kind):
        name, hint = prefix + option.name.replace("_", "-"), hints[option.name]
        yield name, hint
        if dataclasses.is_dataclass(hint) and isinstance(hint, type):
            yield from _options(hint, f"{name}.")


def as_arguments(config: Mapping[str, Any], kind: type, path: Path) -> list[str]:
    known, arguments = dict(_options(kind)), []
    for key, value in config.items():
        if key not in known:
            near = get_close_matches(key, known, 1) or [k for k in known if k.endswith(f".{key}")]
            hint = f"Did you mean {near[0]}?" if near else "--help lists the options."
            raise ConfigError(f"{path} has the unknown key {key!r}. {hint}")
        hint, word = known[key], str(value).strip().lower()
        if dataclasses.is_dataclass(hint):
            if word not in _NULLS:
                raise ConfigError(f"In {path}, {key} is a section. Set keys such as {key}.name.")
        elif hint is bool or (hint == bool | None and word not in _NULLS):
            if word not in _BOOLS:
                raise ConfigError(f"In {path}, {key} must be true or false, not {value!r}.")
            section, dot, name = key.rpartition(".")
            arguments.append(f"--{section}{dot}{'' if _BOOLS[word] else 'no-'}{name}")
        elif isinstance(value, list):
            arguments += [f"--{key}", *map(str, value)]
        elif word in _NULLS and type(None) in getattr(hint, "__args__", ()):
            arguments.append(f"--{key}=None")
        else:
            arguments.append(f"--{key}={_spell(value, hint)}")
    return arguments


def spell_optional_flags(words: list[str], kind: type) -> list[str]:
    """Let an option that is true, false or left out be given as --x, --no-x or --x false."""
    meanings: dict[str, tuple[str, bool]] = {}
    for key in [key for key, hint in _options(kind) if hint == bool | None]:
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


def _spell(value: Any, hint: Any) -> str:
    kinds = (hint, *getattr(hint, "__args__", ()))
    if int in kinds and not isinstance(value, bool):
        try:
            if float(value).is_integer() and not str(value).isdigit():
                return str(int(float(value)))  # 1e6
        except (ValueError, TypeError):
            pass
    return str(Path(str(value)).expanduser()) if Path in kinds else str(value)
