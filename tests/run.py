"""Install what the tests need into .venv, and run them: `python tests/run.py [pytest options]`.

`--suite NAME` runs instead the tests that need a venv of their own, because their pins conflict.
`--oldest` installs the oldest version of everything that pyproject.toml allows. Without `--suite`,
it tests the base install and then the extras.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PIP = ["pip", "install", "-q", "--no-compile"]
PYTEST = ["pytest>=8.4", "pytest-timeout"]
CONTRACT = [f"tests/vector/test_{name}.py" for name in ("contract", "engine", "infos", "kernels")]
LIFE = [
    f"tests/vector/test_{name}.py" for name in ("handover", "interrupts", "faults", "lifecycle")
]
# Each suite: its pip commands, and its tests. The two that CI runs beside the main one install a
# copy, because an editable install replaces the kernels that the others are importing.
SUITES = {
    None: ([["-e", ".[test]"]], ["-n", "3", "--dist", "worksteal"]),
    "base": (
        [[".", *PYTEST]],
        [*CONTRACT, "-k", "not (portable or process or alone or zero_copy)"],
    ),
    "newest-python": (  # whichever runs this file
        [[".", *PYTEST]],
        [*CONTRACT, *LIFE, "-k", "not (portable or remote or alone or zero_copy or one_thread)"],
    ),
    "d4rl": ([["-e", ".[d4rl]", *PYTEST]], ["tests/envs/robots/test_d4rl.py"]),
    "robomimic": ([["-e", ".[robomimic]", *PYTEST]], ["tests/envs/robots/test_robomimic.py"]),
    "libero": (
        # Without LIBERO's own requirements, which are mostly for training and bring torch.
        [
            ["-e", ".", "robosuite==1.4.0", "mujoco<3.4", "termcolor", *PYTEST],
            ["--no-deps", "hf-libero<0.2"],
        ],
        ["tests/envs/robots/test_libero.py"],
    ),
}

# The tests compare with these libraries, which need newer versions than we do.
TOO_NEW = ("envpool", "rlmesh", "torch==", "torchrl")
# By suite: where Minari or Gymnasium-Robotics needs a newer version than the base install.
RAISED = {None: {"numpy": "2.0"}, "d4rl": {"gymnasium": "1.2"}}


def lower_bounds():
    """The oldest allowed version of each requirement of the product's, by name."""
    extras = PROJECT["project"]["optional-dependencies"]
    groups = [PROJECT["build-system"]["requires"], PROJECT["project"]["dependencies"]]
    groups += [group for name, group in extras.items() if name not in ("test", "lint", "docs")]
    bounds = (re.match(r"([\w-]+)(?:\[.*])?>=([\d.]+)", x) for group in groups for x in group)
    return {bound[1]: bound[2] for bound in bounds if bound}


def oldest_installs(suite, scratch):
    """The suite's install commands and tests. pip would try versions for a quarter of an hour."""
    (installs, tests), bounds = SUITES[suite], lower_bounds()
    if suite is None:
        wanted = PROJECT["project"]["optional-dependencies"]["test"]
        installs = [[x.replace("plugrl-async", ".") for x in wanted if not x.startswith(TOO_NEW)]]
        tests = [*tests, "-k", "not (envpool or rlmesh or torchrl or migrating)"]
    bounds |= RAISED.get(suite, {})
    (build := scratch / "build.txt").write_text(f"setuptools=={bounds.pop('setuptools')}")
    (pins := scratch / "pins.txt").write_text("\n".join(map("==".join, bounds.items())))
    uv = ["uv", "pip", "install", "-q", "-c", pins, "--build-constraints", build]
    # uv's cache can hold an earlier build of the product, which has the same version.
    installs = [*installs, ["--no-cache", "--no-deps", "--reinstall", "."]]
    return [[*PIP, "uv"], *([*uv, *arguments] for arguments in installs)], tests


def run(suite, oldest, pytest_options):
    """Returns pytest's exit code."""
    home = ROOT / "-".join(filter(None, [".venv", oldest and "oldest", suite]))
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(home, with_pip=True)
    with tempfile.TemporaryDirectory() as scratch:  # a shared build folder keeps deleted files
        (config := Path(scratch, "build.cfg")).write_text(f"[build]\nbuild_base={scratch}\n")
        environment = os.environ | {"DIST_EXTRA_CONFIG": str(config)}
        installs, tests = SUITES[suite]
        commands = [[*PIP, *arguments] for arguments in installs]
        if oldest:
            commands, tests = oldest_installs(suite, Path(scratch))
        for command in commands:
            subprocess.run([python, "-m", *command], cwd=ROOT, env=environment, check=True)
    command = [python, "-m", "pytest", "-q", *tests, *pytest_options]
    return subprocess.run(command, cwd=ROOT).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=[name for name in SUITES if name])
    parser.add_argument("--oldest", action="store_true")
    options, extra = parser.parse_known_args()
    # Most installed code is never run, and the rest is imported by thousands of workers.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Or every process that imports NumPy starts threads that spin beside the other tests.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    suites = ["base", None] if options.oldest and not options.suite else [options.suite]
    sys.exit(max([run(suite, options.oldest, extra) for suite in suites]))
