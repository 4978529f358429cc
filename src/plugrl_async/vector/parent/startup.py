"""Wait for the workers to build their envs, and check that the envs agree."""

import pickle
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from plugrl_async._base.bell import Bell
from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ConfigError, EnvError
from plugrl_async.vector.catching import also, also_its_cause, env_error
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.health import Hang, death_of, dump_stacks
from plugrl_async.vector.parent.workers import Workers
from plugrl_async.vector.shared.raised import FORK_HINT
from plugrl_async.vector.shared.settings import Description, Settings
from plugrl_async.vector.waiting import TICK

_IF_IT_WORKS_HERE = f"Does the factory work in your own process? {FORK_HINT}"


def build_envs(
    workers: Workers, bell: Bell, settings: Settings, progress: Callable[[int, int], None] | None
) -> list[Description]:
    found: dict[int, Description] = {}
    total, timeout = sum(map(len, workers.seats)), settings.timeouts["start_timeout"]

    def on_mail(handle: Handle, name: str, unit: int, value: Any) -> None:
        if name == "unbuilt":
            what = f"Env {unit} raised while it was being built"
            fresh = settings.own_process and not settings.forked
            raise also_its_cause(env_error(what, (unit,), value, _IF_IT_WORKS_HERE * fresh))
        try:
            found[unit] = description = pickle.loads(value)
        except Exception as error:
            raise EnvError(
                f"Env {unit} has spaces or metadata that cannot be unpickled: {error!r}", (unit,)
            ) from None
        if description.spaces[0] is None:
            description.spaces = found[unit - 1].spaces
        handle.heard_at = time.monotonic()

    for seat in range(len(workers.seats)):
        workers.start(seat).tell("build")
    while len(found) < total:
        bell.wait(0.002 if workers.backlog else TICK)
        for handle in workers.handles:
            died = not handle.lives()
            handle.read(on_mail)
            unit = next((k for k in workers.seats[handle.seat] if k not in found), None)
            if died:
                handle.exit_code(1.0)
                name, during = f"Worker {handle.seat}", f"it was building env {unit}"
                cure = "Call that env's factory on its own to see why."
                raise death_of(handle, name, during, () if unit is None else (unit,), cure)
            if unit is not None and timeout and time.monotonic() - handle.heard_at > timeout:
                for _ in dump_stacks(handle):
                    time.sleep(0.005)
                what = f"Env {unit} took more than {timeout:g} s to build"
                raise Hang(handle, what, "start_timeout", [unit]).error((unit,))
        if progress is not None:
            progress(len(found), total)
    return [found[unit] for unit in range(total)]


def warn_of_one_world(simulator: str, units: int) -> None:
    warnings.warn(
        f"These envs use {simulator}, which can keep one world for a whole process, and they share "
        "processes. THEY MAY OVERWRITE EACH OTHER without any error. Give each a process: pass "
        f"num_workers={units} (--num-workers {units}), with the default backend. "
        "plugrl_async.check_env(factory) tells whether they need it.",
        RuntimeWarning,
        stacklevel=1,
    )


def check_agreement(found: Sequence[Description], settings: Settings) -> None:
    mode, first = settings.mode, found[0]
    checked = {id(first.spaces)}
    for unit, other in enumerate(found):
        if (other.block is None) != (first.block is None):
            raise ConfigError("env_fns mixes single and batched envs. Use one kind.")
        if other.block is not None and other.block[1] is not mode:
            raise ConfigError(
                f"Batched env {unit} resets its episodes in {other.block[1]}, and the engine in "
                f"{mode}. Pass autoreset_mode={other.block[1]}."
            )
        if id(other.spaces) not in checked:
            checked.add(id(other.spaces))
            if misfit := other.misfit(first.spaces, settings.same_spaces):
                raise also(ConfigError(f"Env {unit} {misfit}"), RuntimeError)
    if first.block is not None:
        if mode is AutoresetMode.DISABLED:
            raise ConfigError("A batched env must reset its own episodes. Turn its autoreset on.")
        if settings.recycle_episodes or settings.recycle_memory_mb:
            raise ConfigError("A batched env cannot be recycled: its episodes never end together.")
        if any(Tree(space).opaque for space in first.spaces):
            raise ConfigError("A batched env needs spaces made of arrays. Host its envs singly.")
