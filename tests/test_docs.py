"""The code, commands and links in the docs are real."""

import re
import shlex
import subprocess
import sys
from functools import partial

import gymnasium
import pytest

from plugrl_async.cli.parse import parse
from tests.manual import PAGES, ROOT, blocks, python_of

COMMAND = re.compile(
    r"^(?: {4}|.*&& |(?:mpirun|srun) .*? )?(?:\.venv/bin/)?plugrl-async ([^#\n]*)", re.M
)
# The Python of these two needs what their commands make.
ROAD, SAMPLING = ROOT / "docs/offline.md", ROOT / "docs/sampling.md"


def commands():
    for page in PAGES:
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in (ROAD, SAMPLING) and python_of([p], ray=False)],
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


@pytest.mark.keeps_descriptors
def test_the_road_from_a_model_to_a_clone(run):
    pytest.importorskip("torch").set_num_threads(1)  # more would spin beside the other tests
    scores = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", ROAD.read_text(), re.S):
        if language == "python":
            exec(block, {})
            continue
        summaries = [run(*shlex.split(x)) for x in COMMAND.findall(block.replace("\\\n", " "))]
        scores += [
            x["evaluation"]["overall"]["mean_return"] for x in summaries if "evaluation" in x
        ]
    assert len(scores) == 2 and min(scores) > 50  # a random policy gets 22


@pytest.mark.keeps_descriptors
def test_sampling_from_several_games(run):
    (command,) = COMMAND.findall(SAMPLING.read_text())
    run(*shlex.split(command.replace("100000", "500")))
    exec(python_of([SAMPLING], ray=False), names := {})
    assert len(names["dataset"].tasks) == 5 and 0 < len(names["windows"]) < len(names["rows"]) / 4
