"""Build a worker's envs at the start, and stop at one that should not have neighbours."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from plugrl_async.envs.layers import layers_of
from plugrl_async.vector.shared.generators import GlobalGenerators
from plugrl_async.vector.shared.libraries import (
    OPENGL,
    is_installed,
    one_world_simulators,
    package_of,
    unusable_in_a_fork,
)
from plugrl_async.vector.shared.messages import dumps
from plugrl_async.vector.shared.raised import ErrorSender
from plugrl_async.vector.shared.settings import Settings
from plugrl_async.vector.workers.factories import Factory
from plugrl_async.vector.workers.gl import GLContexts
from plugrl_async.vector.workers.inspection import describe
from plugrl_async.vector.workers.outbox import Outbox
from plugrl_async.vector.workers.sharing import SharingRule, declaration


class Builder:
    def __init__(
        self, settings: Settings, outbox: Outbox, errors: ErrorSender, gl: GLContexts
    ) -> None:
        self._settings, self._outbox, self._errors, self._gl = settings, outbox, errors, gl
        self.generators = GlobalGenerators(settings.by_default) if settings.own_process else None
        self.envs: dict[int, Any] = {}  # by env key, until they have slots
        self._rule = SharingRule()
        self._earlier_simulators = one_world_simulators()  # which the program itself has loaded

    def build(self, factories: Mapping[int, Callable[[], Any]]) -> None:
        """Tell the parent of each env. It gives those after a doubtful one to other workers."""
        if len(factories) > 1:
            self._at_start = set(sys.modules), _surroundings()
        spaces, keys_by_core = None, dict[int, int]()
        for env_key, factory in factories.items():
            try:
                self._check_fork(None, factory)
                env = self._make(env_key, factory)
                found, first = (
                    describe(env),
                    keys_by_core.setdefault(id(layers_of(env)[-1]), env_key),
                )
                self._check_fork(env, factory)
                if self._settings.by_default and len(factories) > 1:
                    found.doubt = self._doubt(env, factory)
                    found.imports = self._harmless_imports() if found.doubt else []
                elif simulator := self.one_world(env, factory):
                    self._outbox.urgent("one_world", env_key, simulator)
                if first != env_key and self._settings.own_process and not found.doubt:
                    raise ValueError(
                        f"It is the same object as env {first}, with which it shares a worker. "
                        "Have each factory make a new env, or leave num_workers out."
                    )
                if found.spaces == spaces:
                    found.spaces = (None, None)  # large Boxes are costly to send
                else:
                    spaces = found.spaces
                self._outbox.urgent("built", env_key, dumps(found))
            except BaseException as error:
                # We cannot see in an env's code whether it will use CUDA. So if a build fails in a
                # fork of a program that has started such a library, we try fresh interpreters.
                if broken := self._settings.broken_by_fork:
                    self._give_up_fork(" or ".join(sorted({*broken.values()})))
                self._outbox.urgent("unbuilt", env_key, self._errors.pack(error))
                raise
            if found.doubt:
                return

    def _make(self, env_key: int, factory: Callable[[], Any]) -> Any:
        generators, seed = self.generators, self._settings.build_seed
        if generators is not None and (seed is not None or not self.envs):
            generators.before_build(*(() if seed is None else (seed, env_key, 0)))
        with self._watching_calls():
            self.envs[env_key] = self._gl.run(env_key, factory)
        if generators is not None and len(self.envs) == 1:
            generators.after_build()
        return self.envs[env_key]

    def _doubt(self, env: Any, factory: Any) -> str | None:
        if isinstance(factory, Factory) and (why := factory.why_not_copied):
            return f"its factory cannot be copied for each env ({why})"
        if simulator := self.one_world(env, factory):
            return f"it uses {simulator}, which keeps one world for a whole process"
        if getattr(env, "render_mode", None) is not None and not self._gl.can_restore:
            return "it renders, and only on Linux can a worker keep its envs' OpenGL contexts apart"
        try:
            return next(self._rule.doubts(env, _unwrapped(factory)), None)
        except Exception as error:  # of an object that does not even let itself be looked at
            return f"it cannot be examined ({error!r})"

    def _harmless_imports(self) -> list[str]:
        """The installed modules that the build has imported, if a template could do so for all.

        Otherwise each worker pays for them, with seconds and up to hundreds of megabytes.
        """
        modules, surroundings = self._at_start
        if surroundings != _surroundings() or threading.active_count() > 1:
            return []
        if unusable_in_a_fork().keys() - self._settings.broken_by_fork.keys():
            return []
        new = [name for name in list(sys.modules) if name not in modules and "._" not in name]
        return [name for name in new if is_installed(package_of(name))]

    def one_world(self, env: Any, factory: Any = None) -> str | None:
        """A simulator of this env's that has one world for the whole process."""
        loaded = one_world_simulators()
        if not loaded or any(map(declaration, layers_of(env))):
            return None
        rule = _examined(env, factory)
        if "physicsClientId" in rule.words:  # with which PyBullet's functions name their world
            loaded.pop("pybullet", None)
        for package, simulator in loaded.items():
            if package in rule.packages or package not in self._earlier_simulators:
                return simulator
        return None

    @contextmanager
    def _watching_calls(self) -> Iterator[None]:
        """A library that a fork has broken may hang, so the first build must not get into one."""
        broken = self._settings.broken_by_fork
        if not broken or self.envs:
            yield
            return

        def on_call(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and (
                library := broken.get(package_of(frame.f_globals.get("__name__")))
            ):
                self._give_up_fork(library)

        sys.setprofile(on_call)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _check_fork(self, env: Any, factory: Any) -> None:
        """Before a build and after it, for code that names such a library."""
        if not (broken := self._settings.broken_by_fork):
            return
        packages = _examined(env, factory).packages
        if getattr(env, "render_mode", None) is not None:
            packages.update(OPENGL)
        for package in packages & broken.keys():
            self._give_up_fork(broken[package])

    def _give_up_fork(self, library: str) -> None:
        self._outbox.urgent("broken_by_fork", 0, library)
        os._exit(0)


def _examined(env: Any, factory: Any) -> SharingRule:
    """A rule that has seen all of this env that it can."""
    rule = SharingRule()
    with suppress(Exception):
        list(rule.doubts(env, _unwrapped(factory)))
    return rule


def _unwrapped(factory: Any) -> Any:
    return factory.latest if isinstance(factory, Factory) else factory


def _surroundings() -> Any:
    """What a factory might change so that an import turns out differently."""
    return dict(os.environ), list(sys.path)
