"""Wait for the workers to build their envs, and check that the envs agree."""

import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode
from loguru import logger

from plugrl_async._base.spaces import Tree
from plugrl_async._base.system import private_memory
from plugrl_async._base.wakeup import WakeUp
from plugrl_async.errors import ConfigError, EnvError
from plugrl_async.vector.drop_in.exceptions import also, also_its_cause, env_error
from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.health import Hang, death_of, dump_stacks, until
from plugrl_async.vector.parent.launch import check_room
from plugrl_async.vector.parent.shutdown import CLOSE_GRACE
from plugrl_async.vector.parent.workers import Workers
from plugrl_async.vector.shared.raised import FORK_HINT
from plugrl_async.vector.shared.settings import Description, Settings
from plugrl_async.vector.waiting import TICK

_IF_IT_WORKS_HERE = f"Does the factory work in your own process? {FORK_HINT}"
_IF_IT_WORKS_UNFORKED = (
    "If the factory works in your own process, it may need something that does not survive a "
    'fork. context="spawn" starts fresh interpreters instead.'
)
_IF_UNGUARDED = (
    'These workers run your main script again, so put its work under `if __name__ == "__main__":`.'
)
_TO_SHARE = (
    'If it keeps no state outside itself, set metadata["shares_process"] = True on it, or pass '
    "num_workers (--num-workers)."
)


class BrokenByFork(Exception):
    """The envs use this library, which the program had started before it forked their workers."""


class FirstBuild:
    """Workers start with a share of the envs each, and stop at one that should be alone.

    Such a worker's envs then get a process each. It keeps its first, if that is all it has built.
    """

    def __init__(self, workers: Workers, settings: Settings, context: str | None) -> None:
        self._workers, self._settings = workers, settings
        self._runs_main = context in ("spawn", "forkserver") or os.name != "posix"
        self._total = sum(map(len, workers.assignments))
        self._found: dict[int, Description] = {}
        self._doubtful: list[tuple[Handle, int]] = []  # a worker, and the env at which it stopped
        self._has_split = False

    def run(
        self, wake_up: WakeUp, progress: Callable[[int, int], None] | None
    ) -> list[Description]:
        workers = self._workers
        for worker_index in range(len(workers.assignments)):
            workers.start(worker_index).tell("build")
        while len(self._found) < self._total:
            wake_up.wait(0.002 if workers.backlog else TICK)
            for handle in workers.handles:
                self._hear_from(handle)
            while self._doubtful:
                self._split(*self._doubtful.pop())
            if progress is not None:
                progress(len(self._found), self._total)
        workers.renumber()
        return [self._found[env_key] for env_key in range(self._total)]

    def _hear_from(self, handle: Handle) -> None:
        died, timeout = not handle.lives(), self._settings.options.start_timeout
        handle.read(self._on_reply)
        env_key = next(
            (k for k in self._workers.assignments[handle.worker_index] if k not in self._found),
            None,
        )
        if died:
            name, during = f"Worker {handle.worker_index}", f"it was building env {env_key}"
            cure = "Call that env's factory on its own to see why."
            if handle.exit_code(1.0) == 1 and self._runs_main:
                cure = f"{_IF_UNGUARDED} {cure}"
            raise death_of(handle, name, during, () if env_key is None else (env_key,), cure)
        if env_key is not None and timeout and time.monotonic() - handle.heard_at > timeout:
            for _ in dump_stacks(handle):
                time.sleep(0.005)
            what = f"Env {env_key} took more than {timeout:g} s to build"
            raise Hang(handle, what, "start_timeout", [env_key]).error((env_key,))

    def _on_reply(self, handle: Handle, name: str, env_key: int, value: Any) -> None:
        settings = self._settings
        if name == "broken_by_fork":
            raise BrokenByFork(value)
        if name == "one_world":
            check_one_world(value, self._workers, handle, settings)
            return
        if name == "unbuilt":
            cure = _IF_IT_WORKS_UNFORKED if settings.forked else _IF_IT_WORKS_HERE
            what = f"Env {env_key} raised while it was being built"
            raise also_its_cause(env_error(what, (env_key,), value, cure * settings.own_process))
        try:
            self._found[env_key] = description = pickle.loads(value)
        except Exception as error:
            raise EnvError(
                f"Env {env_key} has spaces or metadata that cannot be unpickled: {error!r}",
                (env_key,),
            ) from None
        if description.spaces[0] is None:
            description.spaces = self._found[env_key - 1].spaces
        if description.doubt:
            self._doubtful.append((handle, env_key))
        handle.heard_at = time.monotonic()

    def _split(self, handle: Handle, doubtful: int) -> None:
        workers = self._workers
        if not self._has_split:
            self._has_split = True
            self._announce_split(handle, doubtful)
            workers.import_for_all(self._found[doubtful].imports)
        env_keys = workers.assignments[handle.worker_index]
        if doubtful == env_keys[0]:
            workers.assignments[handle.worker_index], env_keys = env_keys[:1], env_keys[1:]
        else:
            # The doubtful env may already have disturbed those that were built before it. So the
            # worker is ended, and all its envs are built again.
            handle.tell("close", 0.0)
            for _ in until(lambda: not handle.lives(), CLOSE_GRACE):
                time.sleep(0.005)
            workers.remove(handle)
        for env_key in env_keys:
            self._found.pop(env_key, None)
            workers.start_alone(env_key).tell("build")

    def _announce_split(self, handle: Handle, env_key: int) -> None:
        why = f"Env {env_key} may disturb other envs in its process: {self._found[env_key].doubt}."
        assert handle.helper is not None
        check_room(
            self._total,
            self._total,
            processes=True,
            worker_bytes=private_memory(handle.helper.pid),
            cure=f"{why} So each env needs a process. Use fewer envs. {_TO_SHARE}",
        )
        logger.info(f"{why} So such envs get a process each, which is slower. {_TO_SHARE}")


def check_one_world(simulator: str, workers: Workers, handle: Handle, settings: Settings) -> None:
    """Raise if an env that uses this simulator has a neighbour in its process."""
    total = sum(map(len, workers.assignments))
    if (len(workers.assignments[handle.worker_index]) if settings.own_process else total) > 1:
        raise ConfigError(
            f"These envs use {simulator}, which keeps one world for a whole process, so they would "
            "overwrite each other. Leave num_workers (--num-workers) and the backend out, and each "
            'gets a process. If each has a world of its own, set metadata["shares_process"] = True.'
        )


def check_agreement(found: Sequence[Description], settings: Settings) -> None:
    mode, first = settings.mode, found[0]
    checked = {id(first.spaces)}
    for env_key, other in enumerate(found):
        if (other.block is None) != (first.block is None):
            raise ConfigError("env_fns mixes single and batched envs. Use one kind.")
        if other.block is not None and other.block[1] is not mode:
            raise ConfigError(
                f"Batched env {env_key} resets its episodes in {other.block[1]}, and the engine in "
                f"{mode}. Pass autoreset_mode={other.block[1]}."
            )
        if id(other.spaces) not in checked:
            checked.add(id(other.spaces))
            if misfit := other.misfit(first.spaces, settings.same_spaces):
                raise also(ConfigError(f"Env {env_key} {misfit}"), RuntimeError)
    if first.block is not None:
        if mode is AutoresetMode.DISABLED:
            raise ConfigError("A batched env must reset its own episodes. Turn its autoreset on.")
        if settings.options.recycle_episodes or settings.options.recycle_memory_mb:
            raise ConfigError("A batched env cannot be recycled: its episodes never end together.")
        if any(Tree(space).opaque for space in first.spaces):
            raise ConfigError("A batched env needs spaces made of arrays. Host its envs singly.")
