"""The working folder, environment variables and interpreter flags with which a helper starts."""

import ctypes
import itertools
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

# With these, a helper that imports MPI would join the job under its parent's rank, and abort it.
_OF_MPI = ("OMPI_", "PMI_", "PMIX_", "PRTE_")


@dataclass(frozen=True)
class Surroundings:
    folder: str | None
    variables: dict[str, str]

    @classmethod
    def now(cls) -> "Surroundings":
        """This process's, without what a launcher has set for this process alone."""
        folder, variables = None, _variables()
        with suppress(OSError):
            folder = os.getcwd()
        for name in _for_this_process(variables):
            del variables[name]
        return cls(folder, variables)

    def plus(self, variables: dict[str, str]) -> "Surroundings":
        return Surroundings(self.folder, self.variables | variables)

    def existing_folder(self) -> str | None:
        return self.folder if self.folder and os.path.isdir(self.folder) else None

    def enter(self) -> None:
        """For a helper that could not be started in them."""
        os.environ.clear()
        os.environ.update(self.variables)
        if folder := self.existing_folder():
            os.chdir(folder)


@contextmanager
def hidden_from_children() -> Iterator[None]:
    """A process that starts in here lacks the launcher's variables. `os.environ` is untouched."""
    variables = _variables()
    names = _for_this_process(variables)
    for name in names:
        os.unsetenv(name)
    try:
        yield
    finally:
        for name in names:
            os.putenv(name, variables[name])


def interpreter_flags() -> list[str]:
    """Such as -O, -W and -X."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
    return flags + ["-u"] * getattr(sys.__stdout__, "write_through", False)


def _variables() -> dict[str, str]:
    """With those that native code has set, which `os.environ` lacks."""
    if sys.platform != "linux":
        return dict(os.environ)
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    lines = itertools.takewhile(bool, map(entries.__getitem__, itertools.count()))
    pairs = [os.fsdecode(line).partition("=") for line in lines]
    return {name: value for name, _, value in pairs if name}


def _for_this_process(variables: dict[str, str]) -> list[str]:
    names = [name for name in variables if name.startswith(_OF_MPI)]
    if (cores := _cores_from_ray()) is not None:
        # Ray allows all its cores to each library, and blanks the GPUs, on which EGL crashes.
        set_by_ray = {"OMP_NUM_THREADS": str(max(math.floor(cores), 1)), "CUDA_VISIBLE_DEVICES": ""}
        names += [name for name, value in set_by_ray.items() if variables.get(name) == value]
    return names


def _cores_from_ray() -> float | None:
    """None unless this is a task or an actor of Ray's."""
    ray = sys.modules.get("ray")
    with suppress(Exception):  # Ray asserts that it is not asked in a driver
        if ray is not None and ray.is_initialized():
            return ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
    return None
