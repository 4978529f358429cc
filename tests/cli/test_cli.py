"""The command line, as people use it."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from loguru import logger

from plugrl_async.cli.main import main
from plugrl_async.cli.parse import parse
from tests.conftest import ROOT, logged, summary_of
from tests.leaks import living
from tests.plain_server import PlainServer
from tests.relay import free_port
from tests.toys import until

COUNTERS = ("gym-v1", "--env.factory", "tests.toys:Counter")


def test_the_main_job(spawn):
    job = "atari-v1", "--num-envs", 20, "--skip", 0.1, "--num-episodes", 130, "--json"
    process = spawn(*job, "--env.wrappers", "tests.toys:built_once_open")
    logged(process, "Starting:")  # which a start of under a second does not print
    Path("open").touch()
    summary, log = summary_of(process), process.log.read_text()
    assert summary["episodes"] >= 130 > summary["scored_episodes"] > 0  # lives, and whole games
    assert 0 < summary["skipped_share"] <= 0.1 and summary["mean_return"] >= 0
    assert summary["steps_per_second"] > 0 and summary["startup_seconds"] > 0
    assert summary["possibly_lost_steps"] == 0 and summary["env_steps"] == sum(
        summary["steps_by_env"]
    )
    assert log.count("policy is random") == log.count("No episodes are being saved") == 2
    assert "whole games" in log and "Starting:" in log and "\r" not in log
    assert re.search("Run folder: (.*)", log)[1] == summary["run_dir"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("atari-v1 --skip 10", "Did you mean 0.1?"),
        ("atari-v1 --num-envs 0", "--num-envs must be above 0"),
        ("atari-v1 --env.name Brakeout", "Did you mean: BreakoutNoFrameskip-v4"),
        ("atari-v1 --env.name pong", "Did you mean: PongNoFrameskip-v4"),
        ("atary-v1", "Did you mean atari-v1?"),
        ("classic-v1 --env.name CartPol-v1", "CartPole-v1"),
        ("gym-v1", "--env.name"),
        ("gym-v1 --env.name nowhere:X-v0", "cannot be imported"),
        ("--env.factory tests.toys:nothing", "cannot be loaded"),
        ("probe-v1 --exp-name ../up", "folder's name"),
        ("probe-v1 --min-batch 2", "at least that many envs"),
        ("probe-v1 --runner.replan-steps 2", "--action-horizon"),
        ("probe-v1 --server-port 99999", "cannot be used"),
        ("probe-v1 --server-port 1 --policy a:b", "embedded server"),
        ("probe-v1 --recorder.record-full-rollout", "--recorder.record-video"),
        ("probe-v1 --duration nan", "--duration must be above 0"),
        ("eval probe-v1", "--num-episodes"),
        ("run missing.py", "no file"),
        ("report nowhere", "not a run folder"),
        ("serve-envs probe-v1 --host 0.0.0.0", "PLUGRL_ENV_TOKEN"),
    ],
)
def test_bad_input_gets_one_line(capsys, logs_restored, arguments, says):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line and not list(Path().iterdir())


@pytest.fixture
def logs_restored():
    yield
    logger.remove()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--server-port {port} --connect-timeout 0.5", "No server answered"),
        ("--policy tests.toys:missing", "cannot be loaded"),
    ],
)
def test_failures_have_no_traceback(spawn, arguments, says):
    process = spawn("probe-v1", *arguments.format(port=free_port()).split())
    assert process.wait(60) != 0
    log = process.log.read_text()
    assert says in log.splitlines()[-1] and "Traceback" not in log


def test_a_policy_that_raises_ends_the_run(spawn):
    process = spawn("probe-v1", "--policy", "tests.toys:explode", "--json")
    assert "bad weights" in summary_of(process, 1)["error"]


def test_help_loads_nothing_heavy():
    code = (
        "import sys, contextlib; from plugrl_async.cli.main import main\n"
        "main(['--help'])\n"
        "with contextlib.suppress(SystemExit): main(['atari-v1', '--help'])\n"
        "print({'numpy', 'gymnasium', 'ale_py', 'websockets'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "--recorder.episode-freq" in output and output.endswith("set()\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_ends_the_run_cleanly(spawn, number):
    process = spawn("classic-v1", "--num-envs", 4, "--skip", 0.1, "--json")
    logged(process, "steps/s")
    top = psutil.Process(process.pid)
    tree = [top, *top.children(recursive=True)]
    for each in tree:
        each.send_signal(number)
    summary, log = summary_of(process), process.log.read_text()
    assert (summary["reason"], summary["restarts"], summary["possibly_lost_steps"]) == (
        "interrupted",
        0,
        0,
    )
    assert "Traceback" not in log and "rounds down to no env" in log and not living(tree)


def test_a_second_ctrl_c_exits_at_once(spawn):
    Path("stubborn.py").write_text(
        "import time\nfrom plugrl_async import Runner\n"
        "class Job(Runner):\n    def run(self):\n        self.make_envs()\n"
        "        self.log.info('asleep')\n        time.sleep(1000)\n"
    )
    process = spawn("run", "stubborn.py", "probe-v1")
    logged(process, "asleep")
    tree = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    logged(process, "Stopping")
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130 and until(lambda: not living(tree), 5)


def test_a_paused_server_does_not_keep_the_run_from_ending(spawn):
    def meddle(server, link, exchange):
        if exchange == 3:
            process.terminate()
            link.recv()

    with PlainServer(meddle=meddle) as server:
        process = spawn(*COUNTERS, "--server-port", server.port, "--json")
        summary = summary_of(process)
    assert (summary["env_steps"], summary["possibly_lost_steps"]) == (2, 1)


def test_an_embedded_server_that_is_killed_comes_back(spawn):
    process = spawn("probe-v1", "--json")
    logged(process, "steps/s")
    min(psutil.Process(process.pid).children(), key=lambda child: child.pid).kill()
    logged(process, "(?s)Starting it again.*Connected")
    process.terminate()
    assert summary_of(process)["reconnects"] >= 1


def test_a_terminal_gets_one_live_line(spawn, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    process = spawn("probe-v1", "--duration", 2, "--inference-ms", 30, stderr=theirs)
    os.close(theirs)
    assert process.wait(60) == 0
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert len(re.findall(r"\r\x1b\[2K[\d,]+ steps/s[^\n\r]*bottleneck: server", shown)) >= 2


def test_several_processes_have_disjoint_seeds_and_one_summary(run):
    with PlainServer(10**9) as server:
        options = ["--num-procs", 2, "--num-envs", 2, "--runner.seed", 10, "--num-episodes", 5]
        options += [
            "--runner.use-env-lock",
            "--runner.start-method",
            "forkserver",
            "--exp-name",
            "{a} b",
        ]
        summary = run(*COUNTERS, *options, "--server-host", "0.0.0.0", "--server-port", server.port)
    openings = [infer for infer in server.infers if len(infer["env_indices"]) == 2]
    draws = sorted(x for infer in openings for x in infer["data"]["states"]["obs"][:, 3])
    assert draws == sorted(np.random.default_rng(seed).random() for seed in range(10, 14))
    assert summary["env_steps"] == server.steps and server.closes == [1000, 1000]
    for rank in (0, 1):
        own = json.loads(Path(f"runs/{{a}} b/rollout/proc_00{rank}/summary.json").read_text())
        assert own["completed_episodes"] >= 5
    assert "[process 1] Connected" in Path("runs/{a} b/logs/client.log").read_text()


@pytest.mark.parametrize("lockstep", [False, True])
def test_a_finished_process_closes_at_once_except_in_lockstep(run, lockstep):
    def meddle(server, link, exchange):
        if link.request is server.requests[0] and not closed_first:
            if lockstep:  # hold the first until the second is far past its limit
                until(
                    lambda: (
                        sum(len(c) for (n, _), c in list(server.transitions.items()) if n == 2)
                        > 200
                    )
                )
                closed_first.append(bool(server.closes))
            else:
                closed_first.append(bool(until(lambda: server.closes)))

    closed_first = []
    with PlainServer(10**9, meddle=meddle, lockstep=lockstep) as server:
        run(*COUNTERS, "--num-procs", 2, "--num-episodes", 2, "--server-port", server.port)
    assert closed_first == [not lockstep]


def test_one_failed_process_ends_all(spawn):
    Path("half.py").write_text(
        "from tests.toys import Counter\n"
        "def make(spot):\n    assert (spot.process_id, spot.num_processes) != (1, 2)\n"
        "    return Counter()\n"
    )
    process = spawn(
        "--env.factory", "half:make", "--num-procs", 2, "--runner.pass-proc-id", "--json"
    )
    assert summary_of(process, 1)["error"].startswith("Process 1: Env 0 raised")


def test_a_custom_runner(run):
    example = ROOT / "examples/hill_climb.py"
    summary = run(
        "run", example, "--rounds", 2, "--num-envs", 4, "--num-procs", 2, "--runner.seed", 0
    )
    assert len(summary["results"]) == 2 and summary["evaluation"]["overall"]["episodes"] == 10
    scored = run("run", example, "--eval", "--num-episodes", 3, "--weights", 0, 1, 1, 1)
    assert scored["evaluation"]["overall"]["mean_return"] == 500
    assert 50 <= run("run", example, "--rounds", 10**6, "--num-steps", 50)["env_steps"] < 60


def test_a_runner_may_call_itself_a_dataclass():
    Path("decorated.py").write_text(
        "from dataclasses import dataclass, field\nfrom plugrl_async import Runner\n"
        "@dataclass\nclass Job(Runner):\n"
        "    sizes: list[int] = field(default_factory=lambda: [3])\n"
        "    def run(self): ...\n"
    )
    assert parse(["run", "decorated.py", "probe-v1"])[0].sizes == [3]


def test_run_has_help_without_a_file(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["run", "--help"])
    assert not ended.value.code and "--num-envs" in capsys.readouterr().out
