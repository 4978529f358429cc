"""The libero-v1 family: its suites, tasks and stored initial states.

They are read from the `libero` package's files, which spares every worker an import of torch.
"""

import importlib.util
import pickle
import re
import runpy
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from plugrl_async._base.loading import require
from plugrl_async._base.rendering import render_headless
from plugrl_async.envs.family import Family, Spot, unknown
from plugrl_async.errors import ConfigError

STEP_LIMITS = {
    "libero_spatial": 220,
    "libero_object": 280,
    "libero_goal": 300,
    "libero_10": 520,
    "libero_90": 400,
}


@dataclass(frozen=True)
class LiberoTask:
    instruction: str
    bddl_file: Path
    states_file: Path

    def initial_states(self) -> Any:
        """The file is what `torch.save` makes of a NumPy array: a pickle in a zip."""
        import numpy as np

        with zipfile.ZipFile(self.states_file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            return np.asarray(_ArraysOnly(archive.open(name)).load())


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] in ("numpy", "_codecs") and name in _ARRAY_PARTS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"An initial state file may not use {module}.{name}.")


_ARRAY_PARTS = ("_reconstruct", "ndarray", "dtype", "encode")


def _package() -> Path:
    spec = importlib.util.find_spec("libero")
    assert spec is not None and spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations))) / "libero"


@cache
def load_suite(suite: str) -> list[LiberoTask]:
    root = _package()
    names = runpy.run_path(str(root / "benchmark" / "libero_suite_task_map.py"))["libero_task_map"]
    return [
        LiberoTask(
            re.sub(r"^[A-Z_]+SCENE\d+_", "", name).replace("_", " "),
            root / "bddl_files" / suite / f"{name}.bddl",
            root / "init_files" / suite / f"{name}.pruned_init",
        )
        for name in names[suite]
    ]


@dataclass(kw_only=True)
class Libero(Family):
    """LIBERO's language-conditioned manipulation tasks."""

    task_suite_name: str = "libero_spatial"
    """libero_spatial, libero_object, libero_goal, libero_10 or libero_90."""
    task_id: int = 0
    """The task of every env, unless tasks are spread or --runner.pass-proc-id is given."""
    spread_tasks: bool = False
    """Give env i the task (task_id + i) modulo the number of tasks."""
    num_steps_wait: int = 10
    """Uncounted steps after a reset, for objects to settle."""
    seed: int = 7
    """Seeds the scene."""
    resize_size: int = 224
    """The side of the images that are sent, in pixels."""
    randomize_initial_state: bool = True
    """Otherwise they go in order, and envs that share a task take equal blocks of them."""

    def check(self) -> None:
        if self.task_suite_name not in STEP_LIMITS:
            raise unknown("LIBERO suite", self.task_suite_name, STEP_LIMITS)
        if self.resize_size < 1 or self.num_steps_wait < 0:
            raise ConfigError(
                "--env.resize-size must be above 0, and --env.num-steps-wait not below."
            )
        require("libero", "libero")
        from plugrl_async.envs.robots.libero_assets import fetch_assets

        fetch_assets(_package(), verify=True)

    def assignment(self, spot: Spot) -> tuple[LiberoTask, int, int]:
        """The env's task, its place among the envs that share the task, and their number."""
        tasks = load_suite(self.task_suite_name)
        per_process = spot.total // (spot.num_processes or 1)

        def task_of(index: int) -> int:
            if self.spread_tasks:
                return (self.task_id + index) % len(tasks)
            return (self.task_id if spot.process_id is None else index // per_process) % len(tasks)

        sharing = [i for i in range(spot.total) if task_of(i) == task_of(spot.index)]
        return tasks[task_of(spot.index)], sharing.index(spot.index), len(sharing)

    def task(self, spot: Spot) -> str:
        return self.assignment(spot)[0].instruction

    def step_limit(self) -> int:
        return STEP_LIMITS[self.task_suite_name]

    def make(self, spot: Spot) -> Any:
        render_headless()
        from plugrl_async.envs.robots.libero_assets import fetch_assets
        from plugrl_async.envs.robots.robosuite_envs import LiberoEnv, open_libero

        task, place, sharing = self.assignment(spot)
        states = task.initial_states()
        if not self.randomize_initial_state:
            if len(states) % sharing:
                raise ConfigError(
                    f"{sharing} envs cannot share the {len(states)} initial states of "
                    f"{task.instruction!r} evenly. Change --num-envs or --num-procs."
                )
            block = len(states) // sharing
            states = states[place * block : (place + 1) * block]
        fetch_assets(_package(), verify=False)  # on a node that has not run `check`
        return LiberoEnv(self, open_libero(task.bddl_file, self.seed), task.instruction, states)
