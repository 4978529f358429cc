"""What SB3's callbacks may do while envs are skipped."""

import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from plugrl_async.errors import ConfigError
from plugrl_async.vector.workers.code_uses import uses_from, uses_of

_READS = frozenset({"get_attr", "env_method", "get_images", "render"})
_LIBRARIES = re.compile("stable_baselines3|sb3_contrib")
_HOOKS = ("on_step", "_on_step")
_ROLLOUT_HOOKS = ("on_rollout_start", "_on_rollout_start", "on_rollout_end", "_on_rollout_end")


def _all_in(callback: Any) -> Iterator[Any]:
    yield callback
    for child in [*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)]:
        if child is not None:
            yield from _all_in(child)


def check_callbacks(callback: Any, base: Any) -> None:
    for one in _all_in(callback):
        if getattr(getattr(one, "eval_env", None), "unwrapped", None) is base:
            raise ConfigError(
                f"{type(one).__name__} would reset the training envs in the middle of their "
                "steps. Give it an env of its own."
            )


def reader_of_envs(callback: Any, between_rollouts: bool) -> str | None:
    """The name of a callback whose code reads from envs at each step, or also between rollouts."""
    hooks = _HOOKS + _ROLLOUT_HOOKS if between_rollouts else _HOOKS
    for one in _all_in(callback):
        if isinstance(one, FunctionType):
            name, uses = one.__name__, [uses_of(one.__code__)]
        else:
            name, uses = type(one).__name__, uses_from(type(one), hooks)
        # SB3's own callbacks render only the env that they evaluate on.
        own = [x for x in uses if not any(_LIBRARIES.search(c.co_filename) for c in x.codes)]
        if any(_READS & x.words for x in own):
            return name
    return None
