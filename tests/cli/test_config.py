"""Config files, as people save them."""

from pathlib import Path

import pytest
import yaml

from plugrl_async._base.flags import read_keywords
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
skip: .25
json: TRUE
runner.seed: "3"
duration:
env:
  text: "no"
recorder:
  thread0-only: off
"""


@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", TOML), ("a.YML", YAML), ("a.yaml.txt", YAML)]
)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]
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
        ("a.yaml", "skip: 0\n---\nskip: 1", "single document"),
        ("a.yaml", "env:\n  kwargs: {a: 1, a: 2}", "sets a twice"),
        ("a.yaml", "env:\n  name: no", "env.name must be text.*not False"),
        ("a.yaml", "num_envs: 2.5", "num-envs must be a whole number"),
        ("a.yaml", "num_envs: 010", "may be octal"),
        ("a.yaml", "env:\n  kwargs: {lr: 1e-3}", "1.0e-3"),
        ("a.yaml", "env:\n  kwargs: {day: 2024-01-02}", "date in quotes"),
        ("a.toml", "skip = 0\nskip = 1\n", "overwrite.*line 2"),
        ("a.toml", "json = 3", "json must be true or false"),
        ("a.toml", "skip = 0,1", "line 1"),
        ("a.toml", "", "by name"),
        ("a.ini", "", ".toml"),
    ],
)
def test_mistakes_are_named(name, text, says):
    Path(name).write_text(text)
    with pytest.raises(ConfigError, match=says) as refused:
        parse(["gym-v1", f"--config={name}"])
    assert name in str(refused.value)


@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.yaml", YAML)])
def test_a_file_in_an_encoding_that_the_library_does_not_read_is_refused(name, text):
    Path(name).write_bytes(text.encode("cp1252"))
    with pytest.raises(ConfigError, match=f"{name}.*UTF-8"):
        parse(["--config", name])


def test_keywords_are_what_the_yaml_library_reads():
    table = '{a: FALSE, b: no, c: ~, d: "1.10", e: "123", Up_Down: [1, {f: .inf}], g: 1.0e-3}'
    Path("a.yaml").write_text(
        f"agent: tests.agents:Keeper\nagent_kwargs: {table}\n"
        f"env:\n  <<: [{{name: CartPole-v1}}, {{max_episode_steps: 5}}]\n  kwargs: {table}"
    )
    job = parse(["gym-v1", "--config", "a.yaml"])[0]
    for words in (job.env.kwargs, job.agent_kwargs):
        assert repr(read_keywords(words, "")) == repr(yaml.safe_load(table))
    assert (job.env.name, job.env.max_episode_steps) == ("CartPole-v1", 5)


def test_lists():
    Path("a.toml").write_text("[env]\nagentview_image_size = [48, 64]")
    assert parse(["eval", "robomimic-v1", "--config", "a.toml"])[0].env.agentview_image_size == (
        48,
        64,
    )
