"""The package as users get it, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize("way", ["wheel", "git, without a compiler"])
def test_an_installed_copy_runs_the_main_job(way, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    litter = shutil.ignore_patterns("__pycache__", "*.so", "*.egg-info")
    shutil.copytree(ROOT / "src", source / "src", ignore=litter)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def sh(*command, **changes):
        return subprocess.check_output(command, env=environment | changes, text=True)

    venv.create(home)
    python, pip = home / "bin/python", [sys.executable, "-m", "pip", "-q"]
    install = [*pip, "--python", python, "install", "--no-deps"]
    if way == "wheel":
        sh(*pip, "wheel", "--no-deps", "-w", "dist", source)
        sh(*install, *Path("dist").glob("*.whl"))
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]):
            sh(*git, *step)
        sh(*install, f"git+{source.as_uri()}", CC="false")
    shutil.rmtree(source)
    # Its dependencies come from this venv. A path in a .pth file brings no editable install along.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    compiled = {path.name.split(".")[0] for path in packages.glob("plugrl_async/**/*.so")}
    kernels = {path.stem for path in (ROOT / "src").rglob("*.c")}
    assert compiled == (kernels if way == "wheel" and shutil.which("cc") else set())
    assert sh(python, "-c", "import plugrl_async; print(plugrl_async.__file__)").startswith(
        str(home)
    )
    job = "atari-v1 --num-envs 4 --skip 0.5 --num-steps 200 --json"
    assert json.loads(sh(home / "bin/plugrl-async", *job.split()))["env_steps"] >= 200
