"""Config files, as people save them."""

from pathlib import Path

import pytest

from plugrl_async.cli.parse import parse
from plugrl_async.errors import ConfigError

TOML = """# café
family = "dummy-v1"
num_envs = 8
num-steps = 1e6
skip = 0.25
json = true
runner.seed = 3
[env]
text = "no"
[recorder]
thread0_only = false
"""
YAML = """---
# café
family: dummy-v1
num_envs: 8
--num-steps: 1e6
skip:\xa0.25
json: Yes
runner.seed: "3"
duration:
env:
  text: no
recorder:
  thread0-only: off
"""


@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", TOML), ("a.YML", YAML), ("a.yaml.txt", YAML)]
)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
def test_every_spelling_gives_the_same_options(name, text, encoding, newline):
    Path(name).write_bytes(text.replace("\n", newline).encode(encoding))
    job, family = parse(["--config", name, "--num-envs", "9"])
    assert (family, job.num_envs, job.num_steps, job.skip, job.json) == (
        "dummy-v1",
        9,
        10**6,
        0.25,
        True,
    )
    assert (job.runner.seed, job.env.text, job.recorder.thread0_only, job.duration) == (
        3,
        "no",
        False,
        None,
    )


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("a.yaml", "num_env: 3", "unknown key 'num-env'. Did you mean num-envs"),
        ("a.yaml", "seed: 3", "runner.seed"),
        ("a.toml", "[env]\nnmae = 'x'", "env.name"),
        ("a.yaml", "skip: 0.1\nskip: 0.2", "skip twice"),
        ("a.yaml", "num_envs: 1\nnum-envs: 2", "num-envs twice"),
        ("a.yaml", "json: maybe", "true or false"),
        ("a.yaml", "env: CartPole-v1", "is a section"),
        ("a.yaml", "- skip", "by name"),
        ("a.yaml", "env:\n\tname: x", "line 2"),
        ("a.yaml", "skip: 0\n---\nskip: 1", "several documents"),
        ("a.toml", "skip = 0,1", "line 1"),
        ("a.toml", "", "by name"),
        ("a.ini", "", ".toml"),
    ],
)
def test_mistakes_are_named(name, text, says):
    Path(name).write_text(text)
    with pytest.raises(ConfigError, match=says):
        parse(["classic-v1", f"--config={name}"])


def test_lists():
    Path("a.toml").write_text("[env]\nagentview_image_size = [48, 64]")
    assert parse(["eval", "robomimic-v1", "--config", "a.toml"])[0].env.agentview_image_size == (
        48,
        64,
    )
