"""The run folder, metrics and the report."""

import json
import re
import shlex
import urllib.request
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from plugrl_async.cli.main import main
from plugrl_async.recording.video import file_name
from tests.conftest import logged, summary_of
from tests.toys import Counter, until


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_samples_of_every_third_episode(run):
    options = ["--recorder.episode-freq", 3, "--recorder.metric-window", 2, "--num-episodes", 12]
    summary = run("probe-v1", "--num-envs", 2, *options, "--exp-name", "x", "--tensorboard")
    own = Path("runs/x/rollout/proc_000")
    metrics = lines(own / "metrics/episode_metrics.jsonl")
    assert [m["completed_episode"] for m in metrics] == list(range(3, summary["episodes"] + 1, 3))
    for line, statistics in zip(metrics, lines(own / "metrics/obs_stats.jsonl"), strict=True):
        obs = own / f"sampled/ep_{line['completed_episode']:06d}/env_{line['env_id']:03d}/obs"
        length = 3 + 2 * line["env_id"]
        assert [np.load(obs / end / "states/t.npy")[0] for end in ("first", "last")] == [0, length]
        assert line["episode_return"] == statistics["last"]["states"]["t"]["max"] == length
        assert (obs / "first/text.txt").read_text() == "probe" and (obs / "last/info.json").exists()
    assert (
        json.loads((own / "summary.json").read_text())["timing"]["env_steps"]
        == summary["env_steps"]
    )
    assert json.loads((own / "manifest.json").read_text())["recorder"]["episode_freq"] == 3
    assert json.loads(Path("runs/x/client_config.json").read_text())["options"]["num_envs"] == 2
    assert list(Path("runs/x/tensorboard").iterdir())


def test_pictures_and_videos(run):
    env = ["dummy-v1", "--env.img-width", 30, "--env.img-height", 22, "--env.terminated-prob", 0]
    env += ["--env.max-episode-steps", 5, "--num-envs", 3, "--num-episodes", 6, "--exp-name", "x"]
    run(
        *env,
        "--recorder.episode-freq",
        1,
        "--recorder.record-video",
        "--recorder.record-full-rollout",
    )
    own = Path("runs/x/rollout/proc_000")
    sample = min(own.glob("sampled/*/env_000"))
    assert Image.open(sample / "obs/last/images/wrist.png").size == (15, 11)
    assert imageio_ffmpeg.count_frames_and_secs(sample / "images/base.mp4")[0] == 6
    assert not list(own.glob("sampled/*/env_001/images"))
    frames = imageio_ffmpeg.read_frames(own / "videos/full/images/base.mp4")
    assert next(frames)["size"] == (60, 44) and len(list(frames)) >= 10


def test_an_envs_key_stays_a_file_name():
    assert file_name("../a/b", ".png") == "..%2Fa%2Fb.png"


def test_metrics_and_report_keep_users_text_as_text(spawn, capsys):
    name = '<b>"x"\n'
    Path("broken.py").write_text(
        "from tests.toys import Counter\n"
        "class Env(Counter):\n    def step(self, action):\n"
        "        assert self.episode < 200, '<script>alert(1)</script>'\n"
        "        return super().step(action)\n"
    )
    process = spawn(
        "--env.factory", "broken:Env", "--metrics-port", 0, "--exp-name", name, "--json"
    )
    url = logged(process, r"Metrics: (http://127.0.0.1:\S+)")[1]

    def scrape():
        text = (
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
        )
        samples = {
            s.name: s for family in text_string_to_metric_families(text) for s in family.samples
        }
        return samples["plugrl_restarts_total"].value and samples

    samples = until(scrape)
    until(lambda: len(lines(Path("runs", name, "timeline.jsonl"))) > 2)
    process.terminate()
    summary = summary_of(process)
    assert all(sample.labels["run"] == name for sample in samples.values())
    for key in (
        "env_steps_total",
        "steps_by_env_total",
        "step_seconds_count",
        "round_trip_seconds_count",
    ):
        assert 600 <= samples[f"plugrl_{key}"].value <= 2 * summary["env_steps"]
    assert samples["plugrl_memory_bytes"].value > 1e7 and samples["plugrl_recent_return"].value == 6

    assert main(["report", summary["run_dir"], "--output", "page.html"]) == 0
    page = Path("page.html").read_text()
    assert (
        page.count("<polyline") == 4 and page.count("&lt;script&gt;alert(1)") >= summary["restarts"]
    )
    assert page.index("recent return") < page.index("env steps") and "policy was random" in page
    by_time, by_steps = re.findall(r'class="chart.*?</div>', page)[:2]
    assert " s</span>" in by_time and " s</span>" not in by_steps
    assert (
        f"plugrl-async report {shlex.quote(summary['run_dir'])} --open" in process.log.read_text()
    )
    assert "<script" not in page and name not in page and "http" not in page


def test_a_long_key_is_recorded(run):
    words = "--num-envs", 1, "--num-episodes", 2, "--recorder.episode-freq", 1
    run("gym-v1", "--env.factory", f"{__name__}:with_long_keys", *words, "--backend", "inline")
    found = [path for path in Path("runs").rglob("*") if path.name.startswith("%E5")]
    assert len({path.name for path in found}) >= 2


def with_long_keys():
    keys = ["关节" * 15 + ending for ending in "ab"]
    space = gym.spaces.Dict(dict.fromkeys(keys, Counter.observation_space))
    return gym.wrappers.TransformObservation(Counter(), lambda x: dict.fromkeys(keys, x), space)
