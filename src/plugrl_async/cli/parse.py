"""From arguments to a command object."""

import dataclasses
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import tyro

from plugrl_async._base.loading import load_file
from plugrl_async.cli import commands
from plugrl_async.cli.config import as_arguments, read_config, spell_numbers, spell_optional_flags
from plugrl_async.envs import find_family
from plugrl_async.errors import ConfigError
from plugrl_async.runner.base import Runner
from plugrl_async.runner.jobs import Collect, Custom, Evaluate

_WITH_FAMILY = {
    "eval": Evaluate,
    "bench": commands.Bench,
    "check": commands.Check,
    "serve-envs": commands.ServeEnvs,
}
_WITHOUT_FAMILY = {
    "serve-policy": commands.ServePolicy,
    "report": commands.Report,
    "inspect": commands.Inspect,
    "convert": commands.Convert,
}


def parse(argv: Sequence[str]) -> tuple[Any, str]:
    """The command with its options, and the name of its family."""
    words = list(argv)
    path = _take_config(words)
    config = read_config(path) if path else {}
    prog, family = ["plugrl-async"], config.pop("family", None)
    first = words[0] if words else ""
    kind: Any = _WITHOUT_FAMILY.get(first) or _WITH_FAMILY.get(first) or Collect
    if kind is not Collect or first == "run":
        prog.append(words.pop(0))
    if first == "run" and words[:1] in (["-h"], ["--help"]):
        kind, prog = Custom, [*prog, "FILE"]
    elif first == "run":
        if not words or words[0].startswith("-"):
            raise ConfigError("Usage: plugrl-async run FILE [FAMILY] [options]")
        prog.append(words.pop(0))
        kind = _users_runner(Path(prog[-1]))
        family = family or kind.family
    if first not in _WITHOUT_FAMILY:
        if words and not words[0].startswith("-"):
            family = words.pop(0)
        elif (
            family is None
            and any(w.startswith("--env.factory") for w in words) | ("env.factory" in config)
        ) or (family is None and {"-h", "--help"} & set(words)):
            family = "gym-v1"
        if family is None:
            raise ConfigError(f"Name a family, as in: {' '.join(prog)} atari-v1 (see --help)")
        prog.append(str(family))
        kind = _with_family(kind, find_family(str(family)))
    if {"-h", "--help"} & set(words):
        from plugrl_async.cli.help import help_text

        command = first if first in (*_WITH_FAMILY, *_WITHOUT_FAMILY, "run") else ""
        print(help_text(kind, command, " ".join(prog), family), end="")
        raise SystemExit(0)
    words = spell_numbers(words, kind)
    if path is not None:
        words = as_arguments(config, kind, path) + words  # so that the command line wins
    return tyro.cli(kind, args=spell_optional_flags(words, kind), prog=" ".join(prog)), str(family)


def _take_config(words: list[str]) -> Path | None:
    for k, word in enumerate(words):
        if word.startswith("--config="):
            return Path(words.pop(k).partition("=")[2])
        if word == "--config":
            if k + 1 == len(words):
                raise ConfigError("--config needs a TOML or YAML file.")
            del words[k]
            return Path(words.pop(k))
    return None


def _with_family(kind: type, family: type) -> type:
    namespace = {
        "__annotations__": {"env": family},
        "__doc__": kind.__doc__,
        "__module__": __name__,
        "env": dataclasses.field(default_factory=family),
    }
    return type(kind.__name__, (kind,), namespace)


def _users_runner(path: Path) -> type:
    module = load_file(path)
    cloudpickle.register_pickle_by_value(module)  # other processes and nodes need not have the file
    own = [
        value
        for value in vars(module).values()
        if inspect.isclass(value)
        and issubclass(value, Runner)
        and value.__module__ == module.__name__
    ]
    leaves = [
        kind
        for kind in own
        if not any(other is not kind and issubclass(other, kind) for other in own)
    ]
    if len(leaves) != 1:
        raise ConfigError(
            f"{path} must define one subclass of plugrl_async.Runner, not {len(leaves)}."
        )
    if leaves[0].run is Runner.run:
        raise ConfigError(f"{leaves[0].__name__} in {path} needs a run(self) method.")
    namespace = {"__doc__": leaves[0].__doc__, "__module__": __name__}
    return type(leaves[0].__name__, (leaves[0], Custom), namespace)
