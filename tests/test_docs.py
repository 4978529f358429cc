"""The code, commands and links in the docs are real."""

import re
import shlex
import subprocess
import sys
from functools import partial

import gymnasium
import pytest

from plugrl_async.cli.parse import parse
from tests.manual import OFFLINE, PAGES, RECIPES, ROOT, TUTORIAL, blocks, python_of

COMMAND = re.compile(
    r"^(?: {4}|.*&& |(?:mpirun|srun) .*? )?(?:\.venv/bin/)?plugrl-async ([^#\n]*)", re.M
)
OTHER_PAGES = [page for page in PAGES if page not in (TUTORIAL, RECIPES, OFFLINE)]


def commands():
    for page in OTHER_PAGES:
        for block in blocks(page, "sh"):
            yield from COMMAND.findall(block.replace("\\\n", " "))
    for example in sorted(ROOT.glob("examples/*.py")):
        yield from COMMAND.findall(example.read_text().replace("\\\\\n", " "))


def test_the_main_job_is_documented():
    assert "atari-v1 --num-envs 256 --skip 0.1" in list(commands())


@pytest.mark.parametrize("command", list(commands()))
def test_the_parser_takes_it(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    job, _ = parse(shlex.split(command))
    assert hasattr(job, "run") or hasattr(job, "start")


@pytest.mark.parametrize(
    "page",
    [p for p in OTHER_PAGES if python_of([p], ray=False)],
    ids=lambda p: p.name,
)
def test_the_python_runs(page, policy_server, env_host):
    """Blocks that start Ray run in test_cluster.py. Servers of ours stand in for the local ones."""

    def stand_in(address):
        if address[1] == "8000":
            return f'"{policy_server()}"'
        return f'"{env_host([partial(gymnasium.make, "CartPole-v1")] * 2, backend="thread")}"'

    script = re.sub(r'"(?:ws://)?localhost:(\d+)"', stand_in, python_of([page], ray=False))
    assert set(re.findall(r"([\w.]+):\d{4}", script)) <= {"127.0.0.1"}
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
