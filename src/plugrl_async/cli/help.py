"""Write a command's `--help`: examples, and then its options in groups by purpose."""

import argparse
import dataclasses
import inspect
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from enum import Enum
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import tyro

from plugrl_async.cli.options import Option, descriptions_in, options_of
from plugrl_async.runner.base import Runner

MOST_IN_A_GROUP = 15
_COMMON, _OWN = "Common options", "Options of this command"

# The groups in the order in which they are shown, each with patterns for its options in theirs.
# The longest pattern that matches an option decides. One that none matches is the command's own.
_GROUPS = {
    _COMMON: "env.name num-envs skip duration num-steps num-episodes runner.seed policy agent "
    "host port server-host server-port dataset exp-name json",
    _OWN: "",
    "The env": "env.* runner.max-episode-steps runner.pass-proc-id",
    "The task's rewards": "env.*-weight env.*cost-range env.healthy-reward",
    "The task's start, end and observation": "env.reset-noise-scale env.*healthy* env.main-body "
    "env.*contact-force* env.*-observation",
    "How an Atari game is played": "env.protocol env.episodic-life env.clip-rewards "
    "env.sticky-actions env.full-action-space env.noop-max env.fire-reset env.screen-size "
    "env.frame-stack env.stack-padding env.max-frames",
    "The policy or agent": "agent-kwargs learn evaluating policy-* hook",
    "The actions": "epsilon action-noise action-horizon runner.replan-steps action-dim "
    "discrete-actions seed inference-ms*",
    "The dataset": "dataset-* exact-episodes",
    "The run folder and metrics": "resume runs-dir metrics-* tensorboard recorder.metric-window",
    "Workers and skipping": "num-workers max-lag handover backend runner.start-method "
    "runner.use-env-lock",
    "Faults": "on-error max-restarts step-timeout reset-timeout start-timeout recycle-*",
    "Several processes or machines": "num-procs launcher ray-address",
    "The connection": "pipeline batching min-batch forward-infos *-timeout reconnect-* tls-ca",
    "Access and limits": "*-key allow-* tls-* max-connections max-message-mb",
    "Sampled episodes and videos": "recorder.*",
}
_EXAMPLES = {
    "": [
        "{prog}{env} --num-envs 64 --skip auto --duration 60",
        "{prog}{env} --num-envs 64 --num-steps 100000 --dataset data/mine-v0",
        "{prog}{env} --num-envs 64 --server-host trainer --server-port 8000",
    ],
    "eval": [
        "{prog}{env} --num-episodes 100 --num-envs 16 --policy model.zip",
        "{prog}{env} --num-episodes 5 --server-port 8000 --render gif",
    ],
    "bench": ["{prog}{env} --num-envs 64", "{prog}{env} --inference-ms 20 --plot bench.png"],
    "check": ["{prog}{env}", "{prog}{env} --steps 1000 --json"],
    "serve-envs": ["{prog}{env} --num-envs 32", "{prog}{env} --num-envs 32 --port 8101 --render"],
    "run": ["{prog}{env} --num-envs 16 --duration 60", "{prog}{env} --eval --num-episodes 20"],
    "serve-policy": [
        "{prog} --agent my_agent.py:Mine --agent-kwargs lr=0.001",
        "{prog} --policy model.zip --port 8001",
    ],
    "report": ["{prog} runs/my-run --open", "{prog} runs/my-run --output page.html"],
    "inspect": ["{prog} data/mine-v0", "{prog} data/mine-v0 --no-verify --json"],
    "convert": [
        "{prog} data/mine-v0 data/copy-v0",
        "{prog} data/mine-v0 data/copy-v0 --dataset-format minari",
    ],
}
_NEEDED_BY_FAMILY = {
    "gym-v1": " --env.name CartPole-v1",
    "pettingzoo-v1": " --env.name mpe2.simple_tag_v3",
}
_VALUE_NAMES = {int: "N", float: "NUMBER", str: "TEXT", Path: "PATH"}


def examples_of(command: str, prog: str, family: str | None) -> list[str]:
    """`command` is empty for collecting."""
    env = _NEEDED_BY_FAMILY.get(str(family), "")
    return [example.format(prog=prog, env=env) for example in _EXAMPLES[command]]


def help_text(kind: type, command: str, prog: str, family: str | None) -> str:
    options = [*options_of(kind)]
    about = [_summary_of(x) for x in (kind, *(x.hint for x in options if x.name == "env"))]
    examples = "\n".join(f"  {line}" for line in examples_of(command, prog, family))
    options = [option for option in options if not option.is_section]
    arguments = [x.name.upper() for x in options if _is_positional(x)]
    parser = argparse.ArgumentParser(
        usage=_as_is(" ".join([prog, *arguments, "[options]"])),
        description=f"{_wrapped(' '.join(filter(None, about)))}\n\nExamples:\n{examples}",
        add_help=False,
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
    )
    for title, members in groups_of(options):
        group = parser.add_argument_group(title)
        for option in members:
            _add(group, option)
    last = parser.add_argument_group("Other options")
    last.add_argument("--config", metavar="FILE", help="Read options from a TOML or YAML file.")
    last.add_argument("-h", "--help", action="store_true", help="Show this page.")
    return parser.format_help()


def groups_of(options: Sequence[Option]) -> Iterator[tuple[str, list[Option]]]:
    """In the order in which they are shown."""
    groups: dict[str, list[tuple[int, Option]]] = {title: [] for title in _GROUPS}
    for option in options:
        title, place = _place_of(option)
        groups[title].append((place, option))
    for title, placed in groups.items():
        members = [option for _, option in sorted(placed, key=lambda pair: pair[0])]
        for start in range(0, len(members), MOST_IN_A_GROUP):
            yield title + ", continued" * bool(start), members[start : start + MOST_IN_A_GROUP]


def _place_of(option: Option) -> tuple[str, int]:
    if _is_positional(option):
        return _COMMON, -1
    matches = [
        (len(pattern), title, place)
        for title, patterns in _GROUPS.items()
        for place, pattern in enumerate(patterns.split())
        if fnmatch(option.name, pattern)
    ]
    return max(matches)[1:] if matches and not _is_of_a_users_runner(option) else (_OWN, 0)


def _is_positional(option: Option) -> bool:
    hint = get_type_hints(option.owner, include_extras=True)[option.field.name]
    return tyro.conf.Positional in getattr(hint, "__metadata__", ())


def _is_of_a_users_runner(option: Option) -> bool:
    definer = next(
        x for x in option.owner.__mro__ if option.field.name in inspect.get_annotations(x)
    )
    return issubclass(definer, Runner) and not definer.__module__.startswith("plugrl_async.")


def _summary_of(kind: type) -> str:
    """A dataclass without a docstring is given its signature as one."""
    text = inspect.cleandoc(kind.__doc__ or "").split("\n\n")[0]
    return "" if text.startswith(f"{kind.__name__}(") else " ".join(text.split())


def _add(group: Any, option: Option) -> None:
    text = _descriptions(option.owner).get(option.field.name, "")
    text = _as_is(" ".join(filter(None, [text, _default_of(option, text)])))
    if _is_positional(option):
        group.add_argument(option.name.upper(), help=text)
    elif option.hint in (bool, bool | None):
        section, dot, name = option.name.rpartition(".")
        opposite = [] if name.startswith("no-") else [f"--{section}{dot}no-{name}"]
        group.add_argument(f"--{option.name}", *opposite, action="store_true", help=text)
    else:
        group.add_argument(f"--{option.name}", metavar=_value_of(option.hint), help=text)


_descriptions = cache(descriptions_in)


def _default_of(option: Option, description: str) -> str:
    default = option.default
    if default is dataclasses.MISSING:
        return "" if _is_positional(option) else "Required."
    if default is None or default is False or default in ((), [], "") or "Default:" in description:
        return ""
    values = default if isinstance(default, (tuple, list)) else [default]
    return f"Default: {' '.join(map(_spelled, values))}."


def _spelled(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return "on" if value is True else value.name if isinstance(value, Enum) else str(value)


def _value_of(hint: Any) -> str:
    """What follows the flag, such as N or auto|on|off."""
    origin, parts = get_origin(hint), [x for x in get_args(hint) if x not in (None, type(None))]
    if origin is Literal:
        return "|".join(map(str, parts))
    if origin in (Union, UnionType):
        values = [*map(_value_of, parts)]
        return "|".join(value for value in values if f"{value} ..." not in values)
    if origin is tuple and ... not in parts:
        return " ".join(map(_value_of, parts))
    if origin in (tuple, list, set):
        return f"{_value_of(parts[0])} ..."
    if isinstance(hint, type) and issubclass(hint, Enum):
        return "|".join(hint.__members__)
    return _VALUE_NAMES.get(hint, "VALUE")


def _as_is(text: str) -> str:
    return text.replace("%", "%%")


def _wrapped(text: str) -> str:
    return textwrap.fill(text, max(40, shutil.get_terminal_size().columns - 2))
