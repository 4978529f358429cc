"""Every command's --help: complete, in small groups, and with examples that parse."""

import re
import shlex

import pytest

from plugrl_async.cli.main import main
from plugrl_async.cli.options import options_of
from plugrl_async.cli.parse import parse
from plugrl_async.envs import BUILT_IN
from tests.conftest import ROOT

COMMANDS = [
    *BUILT_IN,
    *(f"{command} mujoco-v1" for command in ("eval", "bench", "check", "serve-envs")),
    *("serve-policy", "report", "inspect", "convert", f"run {ROOT}/examples/hill_climb.py"),
]


def help_of(command, capsys):
    with pytest.raises(SystemExit) as ended:
        main([*command.split(), "--help"])
    assert not ended.value.code
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_listed_and_described_in_a_small_group(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    _, _, examples, *groups = help_of(command, capsys).strip().split("\n\n")
    jobs = [parse(shlex.split(line)[1:])[0] for line in examples.splitlines()[1:]]
    assert len(jobs) in (2, 3) and groups[0].startswith("Common options:")
    listed = []
    for group in groups:
        entries = re.split(r"\n(?=  \S)", group)[1:]
        assert len(entries) <= 15 and "continued" not in group.splitlines()[0]
        for entry in entries:
            usage, description = re.split(r"\s{2,}", entry.strip(), maxsplit=1)
            assert "None" not in usage and not re.fullmatch(r"Default: \S+", description)
            listed.append(usage.split()[0].strip("-,").lower())
    names = [option.name for option in options_of(type(jobs[0])) if not option.is_section]
    assert sorted(listed) == sorted([*names, "config", "h"])


def test_a_runners_own_fields_are_described_however_it_documents_them(capsys, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import plugrl_async\n"
        "class Mine(plugrl_async.Runner):\n"
        "    rate: float = 0.5  # Up to 100%.\n"
        "    # How long to wait.\n"
        "    my_timeout: int = 3\n"
        "    def run(self): ...\n"
    )
    own = help_of("run mine.py probe-v1", capsys).split("Options of this command:")[1]
    own = " ".join(own.split("\n\n")[0].split())
    assert "--rate NUMBER Up to 100%. Default: 0.5. --my-timeout N How long to wait." in own


def test_a_number_may_have_an_exponent_and_anything_else_is_named(capsys):
    job, _ = parse(["probe-v1", "--num-steps", "2e6", "--duration=inf", "--num-envs", "007"])
    assert (job.num_steps, job.duration, job.num_envs) == (2_000_000, float("inf"), 7)
    assert main(["probe-v1", "--num-steps", "many"]) == 2
    assert capsys.readouterr().err == "error: --num-steps must be a whole number, not 'many'.\n"
