"""The commands and links in the docs are real."""

import re
import shlex

import pytest

from plugrl_async.cli.parse import parse
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(
    r"^(?: {4}|.*&& |(?:mpirun|srun) .*? )?(?:\.venv/bin/)?plugrl-async ([^#\n]*)", re.M
)


def commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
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
