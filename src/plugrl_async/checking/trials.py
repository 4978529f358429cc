"""Run two envs with the same seeds and actions in several arrangements, and compare the results."""

import hashlib
import pickle
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from textwrap import shorten
from typing import Any

import numpy as np
from gymnasium import spaces

from plugrl_async._base.spaces import Tree
from plugrl_async.checking.other_thread import ChangingThreads
from plugrl_async.checking.report import EnvReport
from plugrl_async.errors import ConfigError, EnvError
from plugrl_async.transitions.masks import ACTION_MASK
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.options import check_counts

Factory = Callable[[], Any]
Trace = list[dict[str, bytes]]  # for the reset and each step, a digest of each kind of result

_RENDER_EVERY = 10
_TIMEOUTS = {"step_timeout": 30.0, "reset_timeout": 120.0, "start_timeout": 600.0}
_ALLOWED = ("context", "autoreset_mode", "observation_mode", *_TIMEOUTS)


def check_env(factory: Factory, *, steps: int = 200, seed: int = 0, **options: Any) -> EnvReport:
    """Find out whether an env repeats itself, can share a worker, change threads and be restored.

    It runs two such envs with random actions in several arrangements, and compares the results.

    Args:
        factory: Makes the env.
        steps: How many steps each arrangement runs.
        seed: For the resets and the actions.
        options: The engine's `context`, `autoreset_mode`, `observation_mode` and timeouts.

    Raises:
        ConfigError: An option cannot be used here.
        EnvError: The env fails even in a process of its own.
    """
    if unknown := sorted(options.keys() - {*_ALLOWED}):
        raise ConfigError(f"check_env takes {', '.join(_ALLOWED)}, not {', '.join(unknown)}.")
    return check_pair([factory, factory], steps, seed, options)


def check_pair(
    pair: Sequence[Factory], steps: int, seed: int, options: dict[str, Any]
) -> EnvReport:
    check_counts(steps=steps)
    run = partial(_trace, steps=steps, seed=seed, options=_TIMEOUTS | options)
    alone = run(pair, 2)
    findings = {"repeatable": _difference(alone, run(pair, 2), "in a second run")}
    repeatable = not findings["repeatable"]
    trials: dict[str, Any] = {
        "shares_worker": (pair, 1, "beside a twin"),
        "hands_over": ([partial(ChangingThreads, x) for x in pair], 2, "on another thread"),
    }
    for name, (factories, workers, where) in trials.items():
        try:
            trace = run(factories, workers)
            findings[name] = _difference(alone, trace, where) if repeatable else ""
        except (EnvError, ConfigError) as error:  # the latter for a simulator with one world
            cause = "".join(traceback.format_exception_only(error.__cause__ or error))
            findings[name] = f"It failed {where}: {shorten(cause, 200)}"
    shares, hands_over = (False if findings[name] else repeatable or None for name in trials)
    findings["restores"] = _try_restoring(pair, steps, seed, _TIMEOUTS | options)
    failed = {name: finding for name, finding in findings.items() if finding}
    return EnvReport(repeatable, shares, hands_over, failed, "restores" not in failed)


def _try_restoring(pair: Sequence[Factory], steps: int, seed: int, options: Any) -> str:
    """Save in mid-run, and go on both there and in new envs that have a past of their own."""
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(AsyncVectorEnvWithSkipping(pair, num_workers=2, **options))
            for _ in range(2)
        )
        _play(first, first.reset(seed=seed), steps // 3, seed)
        second.reset(seed=seed + 2)
        try:
            states = pickle.loads(pickle.dumps(first.get_state()))
            found = _play(second, shown := second.set_state(states), steps, seed + 1)
        except (EnvError, ConfigError) as error:
            return shorten(str(error.__cause__ or error), 400)
        return _difference(_play(first, shown, steps, seed + 1), found, "after a restore")


def _trace(pair: Sequence[Factory], workers: int, steps: int, seed: int, options: Any) -> Trace:
    with AsyncVectorEnvWithSkipping(pair, num_workers=workers, **options) as envs:
        return _play(envs, envs.reset(seed=seed), steps, seed)


def _play(envs: Any, shown: tuple[Any, Any], steps: int, seed: int) -> Trace:
    """`shown` is the observations and infos from which it starts."""
    envs.action_space.seed(seed)
    tree, (obs, infos) = Tree(envs.single_observation_space), shown
    trace, outcome = [], dict[str, Any]()
    for step in range(steps + 1):
        if step:
            obs, rewards, *flags, infos = envs.step(_actions(envs, infos))
            outcome = {"rewards": rewards, "episode ends": flags}
        seen = {x.name("observation"): x.pick(obs, "") for x in tree.leaves} | outcome
        if envs.render_mode == "rgb_array" and step % _RENDER_EVERY == 0:
            seen["rendered frames"] = np.concatenate([*map(np.ravel, envs.render())])
        trace.append({name: _digest(value) for name, value in seen.items()})
    return trace


def _actions(envs: Any, infos: dict[str, Any]) -> Any:
    masked = isinstance(envs.single_action_space, spaces.Discrete) and ACTION_MASK in infos
    if masked and infos[f"_{ACTION_MASK}"].all():
        return envs.action_space.sample(tuple(np.array(x, np.int8) for x in infos[ACTION_MASK]))
    return envs.action_space.sample()


def _digest(value: Any) -> bytes:
    return hashlib.sha256(pickle.dumps(value)).digest()


def _difference(first: Trace, second: Trace, where: str) -> str:
    for step, (expected, found) in enumerate(zip(first, second, strict=True)):
        if names := [name for name in expected if expected[name] != found[name]]:
            when = f"step {step}" if step else "the first reset"
            return f"At {when}, its {' and '.join(names)} differed {where}."
    return ""
