"""However a long run is ended or disturbed, it loses nothing and leaves nothing."""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from prometheus_client.core import GaugeMetricFamily

from plugrl_async import open_dataset
from plugrl_async._base import limits
from plugrl_async.errors import ConfigError, EnvError
from plugrl_async.recording import files
from plugrl_async.recording.metrics import MOST_CONNECTIONS, MetricsPage
from plugrl_async.runner.scores import format_scores, score_table
from tests.conftest import descriptors, logged, scrape, summary_of
from tests.leaks import living
from tests.toys import Counter, Faulty, Runs, until

JOB = "--env.factory", "tests.awkward:Chatty", "--num-envs", 2, "--inference-ms", 5, "--json"
STORED = *JOB, "--dataset", "set", "--dataset-format", "shards"


def await_steps(beyond=0):
    def steps():
        found = [json.loads(path.read_text()) for path in Path().glob("runs/*/summary.json")]
        return found and found[0]["env_steps"] > beyond and found[0]["env_steps"]

    return until(steps)


def assert_clean(process):
    summary = summary_of(process)
    assert (summary["reason"], summary["restarts"]) == ("interrupted", 0)
    assert open_dataset("set").total_steps == summary["env_steps"] > 0


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_to_every_process_after_the_reader_of_stderr_has_gone(spawn, number):
    process = spawn(*STORED, "--num-procs", 2, stderr=subprocess.PIPE)
    process.stderr.close()
    process.stderr = None
    await_steps()
    top = psutil.Process(process.pid)
    for each in (top, *top.children(recursive=True)):
        each.send_signal(number)
    assert_clean(process)


def test_a_signal_to_processes_that_have_only_just_started(spawn):
    process = spawn(*STORED, "--num-procs", 2)
    top = psutil.Process(process.pid)
    until(lambda: len(top.children()) == 3)
    for each in (top, *top.children(recursive=True)):
        each.terminate()
    assert summary_of(process)["reason"] == "interrupted"


def test_under_nohup_and_without_stderr_it_goes_on(spawn):
    process = spawn(*STORED, prefix=["sh", "-c", 'trap "" HUP; exec "$@" 2>&-', "sh"])
    steps = await_steps()
    process.send_signal(signal.SIGHUP)
    await_steps(steps + 100)
    process.terminate()
    assert_clean(process)


def test_all_processes_pause_with_the_launcher(spawn):
    process = spawn(*STORED, "--num-procs", 2)
    steps = await_steps()
    collectors = [child for child in psutil.Process(process.pid).children() if child.children()]
    process.send_signal(signal.SIGSTOP)
    until(lambda: [child.status() for child in collectors] == ["stopped"] * 2)
    process.send_signal(signal.SIGCONT)
    await_steps(steps)
    process.terminate()
    assert_clean(process)


def test_an_env_that_never_finishes_an_episode_ends_the_run(engine):
    envs = engine(
        [partial(Faulty, length=999)], on_error="restart", max_restarts=1, backend="thread"
    )
    envs.reset()
    with pytest.raises(EnvError, match="4 times without finishing an episode"):
        for t in range(1, 1000):
            envs.step([0 if t % 150 else 99])


def test_a_run_with_only_faults_is_not_finished(spawn):
    process = spawn("--env.factory", "tests.awkward:Brittle", "--num-steps", 9, "--json")
    assert "No episode was finished" in summary_of(process, 1)["error"]


def test_a_file_of_lines_is_capped_and_a_torn_line_costs_no_other(monkeypatch):
    monkeypatch.setattr(files, "LINE_FILE_BYTES", 20)
    (path := Path("events.jsonl")).write_text('{"torn')
    files.append_capped(path, 0)
    assert path.read_text().splitlines() == ['{"torn', "0"]
    for number in range(1, 100):
        files.append_capped(path, number)
    kept = (files.older_lines(path).read_text() + path.read_text()).split()
    assert kept == [*map(str, range(100 - len(kept), 100))] and 7 <= len(kept) <= 14


def test_a_memory_limit_below_a_fresh_worker_is_named(engine, logs):
    envs = engine([Counter], recycle_memory_mb=5)
    envs.reset()
    until(lambda: envs.step([0]) and any("A fresh worker takes" in line for line in logs))


@pytest.mark.parametrize("workers", [1, 3])
def test_a_simulator_in_its_own_session_ends_with_its_killed_worker(engine, workers):
    def start():
        if not (forked := os.fork()):
            os.setsid()
            signal.pause()
        command = [sys.executable, "-c", "import signal; signal.pause()"]
        return [forked, subprocess.Popen(command, start_new_session=True).pid]

    envs = engine([Runs] * workers, num_workers=workers, on_error="restart")
    envs.reset()
    first, *others = ([*map(psutil.Process, pids)] for pids in envs.call("run", start))
    until(lambda: os.getsid(first[0].pid) == first[0].pid)
    os.kill(envs.call("pid")[0], 9)
    envs.step([0] * workers)
    assert until(lambda: not living(first), 10) and all(living(x) == x for x in others)


@pytest.mark.parametrize(
    ("file", "says"), [("memory.max", "GB of memory"), ("pids.max", "1,001 processes")]
)
def test_the_cgroups_limits_refuse_at_once(engine, monkeypatch, tmp_path, file, says):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / file).write_text("1000000000" if "memory" in file else "500")
    (tmp_path / "membership").write_text("0::/job/step\n")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    with pytest.raises(ConfigError, match=says):
        engine([Counter] * 1000, num_workers=1000)


def test_idle_connections_neither_pile_up_nor_keep_a_scraper_out(stack):
    class Page(MetricsPage):
        def collect(self):
            yield GaugeMetricFamily("fine", "", 1)

    stack.callback((page := Page("127.0.0.1", 0)).close)
    before = descriptors()
    for _ in range(60):
        stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(page.url).port)))
    assert scrape(page.url) == {"fine": 1}
    assert until(lambda: descriptors() - before <= 60 + MOST_CONNECTIONS, 5)


def test_success_has_one_meaning_and_no_rate_where_there_is_no_notion(spawn):
    process = spawn("eval", "--env.factory", "tests.awkward:Reaching", "--num-episodes", 2)
    assert "100% [" in process.communicate(timeout=100)[0] and logged(process, "Ended")
    assert json.loads(next(Path().glob("runs/*/summary.json")).read_text())["success_rate"] == 1
    episode = {"seed": 0, "task": "pole", "return": 1.0, "success": None, "normalized": None}
    table = score_table([episode])
    assert table["overall"]["success_rate"] is None and "success" not in format_scores(table)
