"""Install what the tests need into .venv, and run them: `python tests/run.py [pytest options]`.

`--suite NAME` runs instead the tests that need a venv of their own, because their pins conflict.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTEST = ["pytest>=8.4", "pytest-timeout"]
CONTRACT = [f"tests/test_{name}.py" for name in ("contract", "engine", "infos", "kernels")]
LIFE = [f"tests/test_{name}.py" for name in ("handover", "interrupts", "faults", "lifecycle")]
# Each suite: its pip commands, and its tests. The two that CI runs beside the main one install a
# copy, because an editable install replaces the kernels that the others are importing.
SUITES = {
    None: ([["-e", ".[test]"]], ["-n", "3", "--dist", "worksteal"]),
    "oldest-gymnasium": (
        [[".", "gymnasium==1.1.0", *PYTEST]],
        [*CONTRACT, "-k", "not (portable or process or alone or zero_copy)"],
    ),
    "newest-python": (  # whichever runs this file
        [[".", *PYTEST]],
        [*CONTRACT, *LIFE, "-k", "not (portable or remote or alone or zero_copy or one_thread)"],
    ),
    "d4rl": ([["-e", ".[d4rl]", *PYTEST]], ["tests/robots/test_d4rl.py"]),
    "robomimic": ([["-e", ".[robomimic]", *PYTEST]], ["tests/robots/test_robomimic.py"]),
    "libero": (
        # Without LIBERO's own requirements, which are mostly for training and bring torch.
        [
            ["-e", ".", "robosuite==1.4.0", "mujoco<3.4", "termcolor", *PYTEST],
            ["--no-deps", "hf-libero<0.2"],
        ],
        ["tests/robots/test_libero.py"],
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=[name for name in SUITES if name])
    options, extra = parser.parse_known_args()
    installs, tests = SUITES[options.suite]
    home = ROOT / (f".venv-{options.suite}" if options.suite else ".venv")
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(home, with_pip=True)
    # Most installed code is never run, and the rest is imported by thousands of workers.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Or every process that imports NumPy starts threads that spin beside the other tests.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as scratch:  # a shared build folder keeps deleted files
        (config := Path(scratch, "build.cfg")).write_text(f"[build]\nbuild_base={scratch}\n")
        environment = os.environ | {"DIST_EXTRA_CONFIG": str(config)}
        for arguments in installs:
            install = [python, "-m", "pip", "install", "-q", "--no-compile"]
            subprocess.run([*install, *arguments], cwd=ROOT, env=environment, check=True)
    sys.exit(subprocess.run([python, "-m", "pytest", "-q", *tests, *extra], cwd=ROOT).returncode)
